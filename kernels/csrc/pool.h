// Threads that run a list of stages, each stage's tasks only after all of the one before.
//
// Every thread has a contiguous share of a stage and then takes from the others' shares. A stage
// ends when its tasks are done, not when the threads meet, so nobody waits for a thread that lost
// its core while it held no task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace octavo {

struct Stage {
  std::function<int()> tasks;
  std::function<void(int task, void* scratch)> run;
  size_t scratch_bytes = 0;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // The caller works too. Calls from several threads take turns.
  void run(const std::vector<Stage>& stages);

 private:
  struct Job;
  struct Scratch;

  void serve(int thread);
  void work(Job& job, int thread, Scratch& scratch);
  template <class Ready>
  void wait(Ready ready);
  void wake();

  const int threads_;
  std::vector<std::thread> workers_;
  std::unique_ptr<Scratch> scratch_;  // the caller's
  std::mutex turn_, mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Job> job_;  // null tells the workers to stop
  std::atomic<unsigned> jobs_started_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace octavo
