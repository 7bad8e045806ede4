// The native half of kvcanary.Step.
#pragma once

#include <mutex>

#include "guard_cache.h"
#include "state_accesses.h"

namespace kvcanary::bindings {

class StepObject {
 public:
  // Takes `step`, which `call` began and whose tensors it reads until it is done.
  StepObject(std::shared_ptr<GuardedCache> cache, Step* step, Call& call, const Batch& batch)
      : cache_(std::move(cache)),
        step_(step),
        tensors_(call.take_tensors()),
        requests_(batch.num_requests),
        tokens_(batch.num_tokens) {}
  StepObject(const StepObject&) = delete;
  ~StepObject() { guard_step_release(step_); }

  // For the engine layer. `end` then records the states. `lengths` is int64, on the host.
  void verify_states(const py::tuple& guards, const py::tuple& accesses, py::handle lengths) {
    Call call = cache_->bare_call();
    std::vector<engine::StateAccess> states = read_state_accesses(call, guards, accesses, requests_, tokens_);
    auto* const words = host_results<int64_t>(lengths, int64_t(states.size()) * requests_);
    state_memory_ = py::make_tuple(guards, accesses, lengths);
    call.run([&](const Device& device) { return engine::verify_states(step_, states, words, device); });
    states_ = std::move(states);
  }

  // For states that are written after `end`, and before `done`.
  void record_states(const py::tuple& guards, const py::tuple& accesses) {
    if (tensors_.empty()) throw std::runtime_error("this step is done, and has let go of its batch");
    Call call = cache_->bare_call();
    const auto states = read_state_accesses(call, guards, accesses, requests_, tokens_);
    call.run([&](const Device& device) { return engine::record_states(step_, states, device); });
  }

  void end(bool forward_ran) {
    Call call = cache_->bare_call();
    try {
      if (forward_ran) {
        for (const Held& held : tensors_)
          held.expect_in_place("Leave a step's tensors alone until it is done");
        call = cache_->checked_call();
        if (!states_.empty())
          call.run([&](const Device& device) { return engine::record_states(step_, states_, device); });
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
    state_memory_ = {};
  }

  bool is_ok() {
    std::unique_lock lock(reading_, std::defer_lock);
    return wait(lock).ok;
  }

  // [(request, last good step)]
  py::list byte_dates() {
    std::unique_lock lock(reading_, std::defer_lock);
    wait(lock);
    py::list dates;
    for (const DamagedRequest& each : engine::byte_dates(step_))
      dates.append(py::make_tuple(each.request, each.last_good_step));
    return dates;
  }

  // (step, ok, [(request, position, last good step)], pages)
  py::tuple verdict() {
    std::unique_lock lock(reading_, std::defer_lock);
    const Verdict verdict = wait(lock);
    py::list requests(verdict.num_requests), pages(verdict.num_pages);
    for (int64_t i = 0; i < verdict.num_requests; ++i) {
      const DamagedRequest& damaged = verdict.requests[i];
      requests[i] = py::make_tuple(damaged.request, damaged.position, damaged.last_good_step);
    }
    for (int64_t i = 0; i < verdict.num_pages; ++i) pages[i] = verdict.pages[i];
    return py::make_tuple(verdict.step, verdict.ok != 0, requests, pages);
  }

 private:
  Verdict wait(std::unique_lock<std::mutex>& lock) {
    Verdict verdict;
    check([&] {
      const py::gil_scoped_release release;
      lock.lock();
      return guard_step_verdict(step_, &verdict);
    }());
    return verdict;
  }

  std::shared_ptr<GuardedCache> cache_;
  Step* step_;
  std::vector<Held> tensors_;
  int64_t requests_, tokens_;
  std::vector<engine::StateAccess> states_;
  py::object state_memory_;
  std::mutex reading_;  // a verdict's arrays last only until the next is read
};

}  // namespace kvcanary::bindings
