#include "guard/handle.h"

#include <pthread.h>

#include <new>

namespace kvcanary::guard {
namespace {

std::shared_mutex& fork_mutex() {
  static std::shared_mutex mutex;
  // The child's thread is not the one that locked it, and so cannot unlock it.
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { new (&mutex) std::shared_mutex; });
  return mutex;
}

}  // namespace

CallLock::CallLock(std::mutex& own) : against_fork_(fork_mutex()), own_(own) {}
CallLock::CallLock(Guard& guard) : CallLock(guard.mutex) {}

void expect_own_device(const Guard& guard, const Device& device) {
  KVC_REQUIRE(
      device.kind == guard.kind && (device.kind == DeviceKind::kCpu || device.ordinal == guard.ordinal),
      "device: expected the one that this Guard was created on");
}

void join(Step& step, const Device& device) {
  dispatch(device, [&](auto backend) {
    const bool capturing = is_capturing(backend);
    if (capturing == step.is_captured()) return step.join(device.stream);
    if (capturing) step.wait();  // a graph cannot wait for work from before its capture
  });
}

void follow_last_step(Guard& guard, const Device& device) {
  if (!guard.unjoined) return;
  if (guard.unjoined->stage == Step::Stage::kOpen)
    fail(Status::kOutOfOrder, "this Guard is in the middle of a step: make the call before it or after it");
  join(*guard.unjoined, device);
  guard.unjoined = nullptr;
}

}  // namespace kvcanary::guard
