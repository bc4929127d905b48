// A work-stealing thread pool. It runs a list of stages (kernel calls) in order: a stage's tasks
// start only when all those of the stage before are done.
//
// The pool shares its cores with Ray's processes, so any thread may be descheduled at any moment,
// and the others must go on without it:
//  - Each thread has a contiguous share of a stage's tasks, and then steals from the others' ends.
//  - There is no barrier: a stage ends when its tasks are done, not when all threads arrive.
//  - A waiting thread steals a running task that is overdue and has written nothing yet.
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

// One kernel call, with its arguments bound.
struct Stage {
  std::function<int()> tasks;
  std::function<void(Task&)> run;
  size_t scratch_bytes = 0;
  bool commits = false;  // see Task::commit
  // Memory that the tasks read once, in task order: a GEMM's weight. Idle threads prefetch it.
  const uint8_t* stream = nullptr;
  size_t stream_bytes = 0;
};

using CpuSet = std::vector<int>;  // the CPUs that a thread may run on; empty for any

class ThreadPool {
 public:
  // The first thread is whichever calls `run`, and is left where it is.
  explicit ThreadPool(const std::vector<CpuSet>& threads);
  ~ThreadPool();

  // Runs the stages to their end. The calling thread works too. Concurrent calls take turns.
  void run(const std::vector<Stage>& stages);

 private:
  using Clock = std::chrono::steady_clock;
  struct Job;
  class Worker;

  void worker_loop(int thread);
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
  std::mutex run_mutex_, mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Job> job_;  // null tells the workers to stop
  alignas(64) std::atomic<unsigned> jobs_started_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace octavo
