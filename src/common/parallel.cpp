#include "common/parallel.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "common/portable.h"

namespace kvcanary {
namespace {

struct Job {
  int64_t count, grain;
  RangeFunction function;
  const void* body;
  std::atomic<int64_t> next{0};

  void work() {
    for (int64_t begin; (begin = next.fetch_add(grain)) < count;) {
      function(body, begin, std::min(begin + grain, count));
    }
  }
};

// Somewhere to wait for a condition on atomics.
class Signal {
 public:
  // Polls first, for about as long as a sleep and a wake-up take: short jobs would be mostly those.
  template <class Condition>
  void wait(const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
    while (!holds()) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      return changed_.wait(lock, holds);
    }
  }

  void wake(int sleepers) {
    {
      const std::lock_guard after_their_last_look(mutex_);
    }
    for (int i = 0; i < sleepers; ++i) changed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

class Pool {
 public:
  void run(Job& job, int helpers) {
    // A second caller works alone rather than wait for the first.
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return job.work();
    grow(helpers);
    job_ = &job;
    seats_ = helpers * kFreeSeat;
    posted_.wake(helpers);
    job.work();
    seats_ &= kFreeSeat - 1;  // a helper that is not here yet is not waited for
    finished_.wait([&] { return seats_ == 0; });
  }

 private:
  static constexpr int64_t kFreeSeat = int64_t{1} << 32, kTakenSeat = 1;

  void grow(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the thread limit, those that exist do the work.
    }
  }

  bool take_seat() {
    for (int64_t seats = seats_; seats >= kFreeSeat;) {
      if (seats_.compare_exchange_weak(seats, seats - kFreeSeat + kTakenSeat)) return true;
    }
    return false;
  }

  void serve() {
    while (true) {
      posted_.wait([&] { return take_seat(); });
      job_->work();
      if ((seats_ -= kTakenSeat) == 0) finished_.wake(1);
    }
  }

  std::mutex turn_;
  Signal posted_, finished_;
  std::atomic<int64_t> seats_{0};  // both counts in one word, so that they change together
  Job* job_ = nullptr;
  int workers_ = 0;
};

// The program's OpenMP runtime, if it has loaded one. LLVM's and Intel's have GCC's entry point too.
class HostTeam {
 public:
  // Whether it ran the job. Asking for another size than the team's would end or start its threads.
  bool run(Job& job, int threads) const {
    if (!parallel_ || !size_ || size_() != threads) return false;
    parallel_([](void* erased) { static_cast<Job*>(erased)->work(); }, &job, threads, 0);
    return true;
  }

 private:
  using Parallel = void(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  Parallel* parallel_ = reinterpret_cast<Parallel*>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  int (*size_)() = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
};

// A forked child has none of its parent's threads. It gets a new pool, and keeps off OpenMP, which would wait
// for them. A pool is never destroyed, since its threads never end.
Pool* pool = new Pool;
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  pool = new Pool;
  forked = true;
});

}  // namespace

void run_on_threads(int threads, int64_t count, int64_t grain, RangeFunction function, const void* body) {
  Job job{count, grain, function, body};
  if (!forked) {
    static const HostTeam team;
    if (team.run(job, threads)) return;
  }
  pool->run(job, int(std::min<int64_t>(threads, ceil_div(count, grain))) - 1);
}

}  // namespace kvcanary
