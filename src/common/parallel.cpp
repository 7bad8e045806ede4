#include "common/parallel.h"

#include <pthread.h>

#include <atomic>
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

class Pool {
 public:
  void run(Job& job, int helpers) {
    // A second caller works alone rather than wait for the first.
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return job.work();
    std::unique_lock lock(mutex_);
    grow(helpers);
    job_ = &job;
    seats_ = helpers;
    lock.unlock();
    for (int i = 0; i < helpers; ++i) wake_.notify_one();
    job.work();
    lock.lock();
    seats_ = 0;
    idle_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void grow(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the thread limit, those that exist do the work.
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [&] { return seats_ > 0; });
      --seats_;
      ++busy_;
      Job& job = *job_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--busy_ == 0) idle_.notify_one();
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable wake_, idle_;
  Job* job_ = nullptr;
  int workers_ = 0, seats_ = 0, busy_ = 0;
};

// Never destroyed, since its threads never end. A forked child has none of them, so it starts afresh.
Pool& shared_pool() {
  static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
  return *pool;
}

}  // namespace

void run_on_pool(int threads, int64_t count, int64_t grain, RangeFunction function, const void* body) {
  Job job{count, grain, function, body};
  shared_pool().run(job, int(std::min<int64_t>(threads, ceil_div(count, grain))) - 1);
}

}  // namespace kvcanary
