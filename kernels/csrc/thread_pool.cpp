// Implements the thread pool. thread_pool.h describes how it schedules tasks.
#include "thread_pool.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif
#if defined(__linux__)
#include <pthread.h>
#endif

namespace octavo {
namespace {

using namespace std::chrono_literals;

// How long a thread spins before it sleeps. A longer wait means that the awaited thread has been
// descheduled, and sleeping frees this core for it.
constexpr auto kSpin = 200us;
constexpr size_t kMaxPrefetch = 256 << 10;  // a part of L2

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// If the system refuses, the thread runs anywhere, which costs only speed.
void bind_to([[maybe_unused]] std::thread& thread, [[maybe_unused]] const CpuSet& cpus) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  if (!cpus.empty()) pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);
#endif
}

// Flushes denormals to zero within a scope. Every thread must round alike, and x86 takes a hundred
// cycles over each denormal.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(0x9fc0); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#endif
};

struct alignas(64) CounterLine {
  std::atomic<uint64_t> counters[8] = {};
};

// What a thread publishes so that its running task can be stolen: which task it is, and how many it
// has finished but not yet reported. All zeros means that there is nothing to steal.
struct Progress {
  uint64_t stage : 16, task : 24, finished : 23, valid : 1;
};

}  // namespace

// The shared state of one call of run(). A late worker may still hold a job after the caller has
// returned. It then finds no task to claim, and so never dereferences `stages`.
struct ThreadPool::Job {
  struct Plan {
    int tasks;
    bool commits;
    const uint8_t* stream;
    size_t stream_bytes;
  };
  struct alignas(64) ProgressSlot {
    std::atomic<Progress> progress{};
  };

  const Stage* stages;
  std::vector<Plan> plans;
  size_t scratch_bytes = 0, lines_per_thread;
  std::vector<CounterLine> lines;
  std::vector<ProgressSlot> slots;
  std::atomic<int> stragglers{0};  // threads that are still in a task that was stolen

  Job(const std::vector<Stage>& list, int threads)
      : stages(list.data()),
        lines_per_thread(list.size() / 8 + 1),
        lines(lines_per_thread * (threads + 1)),
        slots(threads) {
    plans.reserve(list.size());
    for (const Stage& stage : list) {
      const int tasks = stage.tasks();
      const bool fits_progress = tasks < 1 << 23 && plans.size() < 1 << 16;
      plans.push_back({tasks, stage.commits && fits_progress, stage.stream, stage.stream_bytes});
      scratch_bytes = std::max(scratch_bytes, stage.scratch_bytes);
    }
  }

  std::atomic<uint64_t>& done(size_t stage) { return lines[stage / 8].counters[stage % 8]; }

  // Counts claims from the share's front in its low half, and from its back in its high half.
  std::atomic<uint64_t>& claims(size_t stage, int owner) {
    return lines[(owner + 1) * lines_per_thread + stage / 8].counters[stage % 8];
  }

  int share_start(size_t stage, int owner) const {
    return (int64_t(plans[stage].tasks) * owner + slots.size() - 1) / slots.size();
  }
};

// One thread's part in a job. It is also the Task that the thread's kernels see.
class ThreadPool::Worker final : Task {
 public:
  Worker(ThreadPool& pool, int thread) : pool_(pool), thread_(thread) {}

  void work(Job& job) {
    [[maybe_unused]] const FlushDenormals flush;
    if (memory_.size() * sizeof(Chunk) < job.scratch_bytes)
      memory_.resize(job.scratch_bytes / sizeof(Chunk) + 1);
    job_ = &job, scratch = memory_.data(), fetching_ = 0, fetched_ = fetch_end_ = nullptr;
    for (stage_ = 0; stage_ < job.plans.size(); ++stage_) {
      if (complete()) continue;
      const Clock::time_point start = Clock::now();
      finished_ = 0;
      for (int turn = 0; turn < pool_.threads_; ++turn) drain((thread_ + turn) % pool_.threads_);
      const int mine = finished_;
      if (report()) continue;
      const auto timeout =
          2 * (Clock::now() - start) / std::max(mine, 1) + (mine ? 10us : kSpin / 4);
      if (pool_.spin(timeout, [&] { return complete(); }, [&] { prefetch(); })) continue;
      if (job.plans[stage_].commits) steal_overdue();
      pool_.wait([&] { return complete(); });
    }
  }

 private:
  struct alignas(64) Chunk {
    std::byte bytes[64];
  };

  bool complete() const { return job_->done(stage_) == uint64_t(job_->plans[stage_].tasks); }

  // Adds this thread's finished tasks to the stage's count. Returns whether that completed it.
  bool report() {
    if (!finished_) return false;
    const uint64_t done = job_->done(stage_) += std::exchange(finished_, 0);
    if (done < uint64_t(job_->plans[stage_].tasks)) return false;
    pool_.wake();
    return true;
  }

  // Runs tasks from one thread's share until none is left: from the front if the share is this
  // thread's own, else from the back.
  void drain(int owner) {
    const int start = job_->share_start(stage_, owner);
    const uint64_t size = job_->share_start(stage_, owner + 1) - start;
    std::atomic<uint64_t>& claims = job_->claims(stage_, owner);
    auto open = [&](uint64_t count) { return uint32_t(count) + (count >> 32) < size; };
    const bool own = owner == thread_;
    while (size && open(claims.load(std::memory_order_relaxed))) {
      const uint64_t count = claims.fetch_add(own ? 1 : 1ull << 32, std::memory_order_relaxed);
      if (!open(count)) return;
      run(own ? start + uint32_t(count) : start + size - 1 - (count >> 32),
          job_->plans[stage_].commits);
    }
  }

  void run(int task, bool stealable) {
    index = task, stealable_ = stealable, stolen_ = false;
    if (stealable)
      job_->slots[thread_].progress.store({stage_, uint64_t(task), uint64_t(finished_), 1},
                                          std::memory_order_release);
    job_->stages[stage_].run(*this);
    finished_ = stolen_ ? 0 : finished_ + 1;
    if (stolen_ && --job_->stragglers == 0) pool_.wake();
  }

  bool commit() override {
    stolen_ = stealable_ && !job_->slots[thread_].progress.exchange({}).valid;
    return !stolen_;
  }

  // Runs again each task of this stage that another thread has begun but not committed.
  void steal_overdue() {
    for (Job::ProgressSlot& slot : job_->slots) {
      Progress theirs = slot.progress;
      if (!theirs.valid || theirs.stage != stage_) continue;
      if (!slot.progress.compare_exchange_strong(theirs, {})) continue;
      ++job_->stragglers;
      finished_ = theirs.finished;
      run(theirs.task, false);
      report();
    }
  }

  // Prefetches a little more of this thread's share of the next stage that has a `stream`.
  void prefetch() {
    const std::vector<Job::Plan>& plans = job_->plans;
    if (fetching_ <= stage_) {
      for (fetching_ = stage_ + 1; fetching_ < plans.size() && !plans[fetching_].stream;)
        ++fetching_;
      fetched_ = fetch_end_ = nullptr;
      if (fetching_ < plans.size() && plans[fetching_].tasks) {
        const Job::Plan& plan = plans[fetching_];
        fetched_ =
            plan.stream + plan.stream_bytes / plan.tasks * job_->share_start(fetching_, thread_);
        fetch_end_ = fetched_ + std::min(kMaxPrefetch, plan.stream_bytes / pool_.threads_);
      }
    }
    if (fetched_ >= fetch_end_) return relax();
    for (int line = 0; line < 16; ++line, fetched_ += 64) __builtin_prefetch(fetched_, 0, 2);
  }

  ThreadPool& pool_;
  const int thread_;
  std::vector<Chunk> memory_;
  Job* job_;
  size_t stage_, fetching_;
  int finished_;
  bool stealable_, stolen_;
  const uint8_t *fetched_, *fetch_end_;
};

ThreadPool::ThreadPool(const std::vector<CpuSet>& threads)
    : threads_(std::max<int>(threads.size(), 1)), caller_(std::make_unique<Worker>(*this, 0)) {
  try {
    for (int thread = 1; thread < threads_; ++thread)
      bind_to(workers_.emplace_back(&ThreadPool::worker_loop, this, thread), threads[thread]);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    job_ = nullptr;
    ++jobs_started_;
  }
  wake();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const std::vector<Stage>& stages) {
  std::lock_guard turn(run_mutex_);
  const auto job = std::make_shared<Job>(stages, threads_);
  {
    std::lock_guard lock(mutex_);
    job_ = job;
    ++jobs_started_;
  }
  wake();
  caller_->work(*job);
  // A straggler still reads the arguments, which the caller is about to change or free.
  if (job->stragglers) sleep([&] { return job->stragglers == 0; });
}

void ThreadPool::worker_loop(int thread) {
  Worker worker(*this, thread);
  for (unsigned seen = 0;;) {
    wait([&] { return jobs_started_ != seen; });
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Job> job = job_;
    seen = jobs_started_;
    lock.unlock();
    if (!job) return;
    worker.work(*job);
  }
}

template <class Ready, class Idle>
bool ThreadPool::spin(Clock::duration limit, Ready ready, Idle idle) {
  const auto deadline = Clock::now() + limit;
  do {
    for (int turn = 0; turn < 16; ++turn) {
      if (ready()) return true;
      idle();
    }
  } while (Clock::now() < deadline);
  return false;
}

template <class Ready>
void ThreadPool::wait(Ready ready) {
  if (!spin(kSpin, ready, relax)) sleep(ready);
}

template <class Ready>
void ThreadPool::sleep(Ready ready) {
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::wake() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last check of the condition until it sleeps.
  mutex_.lock(), mutex_.unlock();
  changed_.notify_all();
}

}  // namespace octavo
