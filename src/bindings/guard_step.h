// The native half of kvcanary.Step.
#pragma once

#include <mutex>

#include "guard_cache.h"

namespace kvcanary::bindings {

class StepObject {
 public:
  // Takes `step`, which `call` began and whose tensors it reads until it is done.
  StepObject(std::shared_ptr<GuardedCache> cache, Step* step, Call& call)
      : cache_(std::move(cache)), step_(step), tensors_(call.take_tensors()) {}
  StepObject(const StepObject&) = delete;
  ~StepObject() { guard_step_release(step_); }

  void end(bool forward_ran) {
    Call call = cache_->bare_call();
    try {
      if (forward_ran) {
        for (const Held& held : tensors_)
          held.expect_in_place("Leave a step's tensors alone until it is done");
        call = cache_->checked_call();
      }
    } catch (...) {
      end(false);
      throw;
    }
    call.run([&](const Device& device) { return guard_step_end(step_, forward_ran, device); });
  }

  void done() {
    cache_->bare_call().run([&](const Device& device) { return guard_step_done(step_, device); });
    tensors_.clear();
  }

  // (step, ok, [(request, position, last good step)], pages)
  py::tuple verdict() {
    Verdict verdict;
    std::unique_lock lock(reading_, std::defer_lock);
    check([&] {
      const py::gil_scoped_release release;
      lock.lock();
      return guard_step_verdict(step_, &verdict);
    }());
    py::list requests(verdict.num_requests), pages(verdict.num_pages);
    for (int64_t i = 0; i < verdict.num_requests; ++i) {
      const DamagedRequest& damaged = verdict.requests[i];
      requests[i] = py::make_tuple(damaged.request, damaged.position, damaged.last_good_step);
    }
    for (int64_t i = 0; i < verdict.num_pages; ++i) pages[i] = verdict.pages[i];
    return py::make_tuple(verdict.step, verdict.ok != 0, requests, pages);
  }

 private:
  std::shared_ptr<GuardedCache> cache_;
  Step* step_;
  std::vector<Held> tensors_;
  std::mutex reading_;  // a verdict's arrays last only until the next is read
};

}  // namespace kvcanary::bindings
