// Threads that run a list of stages, each stage's tasks only after all of the one before.
//
// The pool shares its cores with Ray's processes, so any thread may lose its core at any moment,
// and the others must get on without it:
//  - Each thread has a contiguous share of a stage, and then takes from the ends of the others'.
//  - A stage ends when its tasks are done, not when the threads meet.
//  - A task that is overdue and has written nothing yet is taken over by a waiting thread.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ops.h"

namespace octavo {

struct Stage {
  std::function<int()> tasks;
  std::function<void(Task&)> run;
  size_t scratch_bytes = 0;
  bool commits = false;  // see Task::commit
  // Memory that the tasks read once, in their order. Waiting threads fetch it early.
  const uint8_t* stream = nullptr;
  size_t stream_bytes = 0;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // The caller works too. Calls from several threads take turns.
  void run(const std::vector<Stage>& stages);

 private:
  using Clock = std::chrono::steady_clock;
  struct Job;
  class Worker;

  void serve(int thread);
  void stop();
  template <class Ready, class Idle>
  bool spin(Clock::duration limit, Ready ready, Idle idle);
  template <class Ready>
  void wait(Ready ready);
  template <class Ready>
  void sleep(Ready ready);
  void wake();

  const int threads_;
  std::vector<std::thread> workers_;
  std::unique_ptr<Worker> caller_;
  std::mutex turn_, mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Job> job_;  // null tells the workers to stop
  alignas(64) std::atomic<unsigned> jobs_started_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace octavo
