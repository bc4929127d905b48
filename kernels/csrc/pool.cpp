#include "pool.h"

#include <algorithm>
#include <chrono>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace octavo {
namespace {

// A longer wait means that the awaited thread has lost its core. Sleeping offers it this one.
constexpr std::chrono::microseconds kSpin{200};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Every thread must round alike, and x86 takes a hundred cycles over each denormal.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(0x9fc0); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#endif
};

struct alignas(64) Line {
  std::atomic<int> counters[16] = {};
};

}  // namespace

struct Pool::Scratch {
  struct alignas(64) Chunk {
    std::byte bytes[64];
  };
  std::vector<Chunk> chunks;

  void* reserve(size_t bytes) {
    if (chunks.size() * sizeof(Chunk) < bytes) chunks.resize(bytes / sizeof(Chunk) + 1);
    return chunks.data();
  }
};

// A late worker may hold a job after its caller has left. It then finds no task to claim, and so
// never follows `stages`.
struct Pool::Job {
  const Stage* stages;
  std::vector<int> tasks;
  size_t scratch_bytes = 0, lines_per_thread;
  std::vector<Line> lines;

  Job(const std::vector<Stage>& list, int threads)
      : stages(list.data()),
        lines_per_thread(list.size() / 16 + 1),
        lines(lines_per_thread * (threads + 1)) {
    tasks.reserve(list.size());
    for (const Stage& stage : list) {
      tasks.push_back(stage.tasks());
      scratch_bytes = std::max(scratch_bytes, stage.scratch_bytes);
    }
  }

  std::atomic<int>& done(size_t stage) { return lines[stage / 16].counters[stage % 16]; }
  std::atomic<int>& claimed(size_t stage, int owner) {
    return lines[(owner + 1) * lines_per_thread + stage / 16].counters[stage % 16];
  }
};

Pool::Pool(int threads) : threads_(std::max(threads, 1)), scratch_(std::make_unique<Scratch>()) {
  for (int thread = 1; thread < threads_; ++thread)
    workers_.emplace_back(&Pool::serve, this, thread);
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    job_ = nullptr;
    ++jobs_started_;
  }
  wake();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(const std::vector<Stage>& stages) {
  std::lock_guard turn(turn_);
  const auto job = std::make_shared<Job>(stages, threads_);
  scratch_->reserve(job->scratch_bytes);
  {
    std::lock_guard lock(mutex_);
    job_ = job;
    ++jobs_started_;
  }
  wake();
  work(*job, 0, *scratch_);
}

void Pool::serve(int thread) {
  Scratch scratch;
  for (unsigned seen = 0;;) {
    wait([&] { return jobs_started_ != seen; });
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Job> job = job_;
    seen = jobs_started_;
    lock.unlock();
    if (!job) return;
    work(*job, thread, scratch);
  }
}

void Pool::work(Job& job, int thread, Scratch& scratch) {
  [[maybe_unused]] const FlushDenormals flush;
  void* const memory = scratch.reserve(job.scratch_bytes);
  for (size_t stage = 0; stage < job.tasks.size(); ++stage) {
    const int tasks = job.tasks[stage];
    auto share_start = [&](int owner) {
      return int((int64_t(tasks) * owner + threads_ - 1) / threads_);
    };
    int finished = 0;
    for (int turn = 0; turn < threads_; ++turn) {
      const int owner = (thread + turn) % threads_;
      const int start = share_start(owner), size = share_start(owner + 1) - start;
      std::atomic<int>& claimed = job.claimed(stage, owner);
      while (size && claimed.load(std::memory_order_relaxed) < size) {
        const int index = claimed.fetch_add(1, std::memory_order_relaxed);
        if (index >= size) break;
        job.stages[stage].run(start + index, memory);
        ++finished;
      }
    }
    std::atomic<int>& done = job.done(stage);
    if (finished && (done += finished) == tasks)
      wake();
    else
      wait([&] { return done == tasks; });
  }
}

template <class Ready>
void Pool::wait(Ready ready) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int spin = 0; spin < 64; ++spin) {
      relax();
      if (ready()) return;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void Pool::wake() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it sleeps.
  mutex_.lock(), mutex_.unlock();
  changed_.notify_all();
}

}  // namespace octavo
