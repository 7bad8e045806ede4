// The CPU back end's threads, whether a call finds them polling, asleep, taken or lost to a fork.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "check.h"

using namespace kvcanary;

// Doubles in place, so a range that was done twice shows, as does one that was not done by the return.
void double_repeatedly(int calls) {
  std::vector<float> values(200'000);
  const int64_t count = values.size();
  const SoftcapParams params{.rows = 1,
                             .columns = count,
                             .input = values.data(),
                             .input_row_stride = count,
                             .output = values.data(),
                             .output_row_stride = count,
                             .scale = 2};
  for (int call = 0; call < calls; ++call) {
    std::ranges::fill(values, 1);
    for (int burst = 0; burst < 3; ++burst) {
      CHECK_OK(softcap(params, Device{.threads = 2 + call % 3}));
      std::this_thread::sleep_for(std::chrono::microseconds(call % 4 * 30));
    }
    CHECK(std::ranges::count(values, 8) == count);
  }
}

double seconds_on(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// The caller alone would get every value right too. If no other thread ever works, the alarm ends this.
void work_until_helped() {
  const auto others = [] {
    return seconds_on(CLOCK_PROCESS_CPUTIME_ID) - seconds_on(CLOCK_THREAD_CPUTIME_ID);
  };
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  alarm(60);
  for (const double enough = others() + 0.05; others() < enough;) double_repeatedly(1);
  alarm(0);
}

// With any argument it leaves out the fork: qemu-user aborts when a forked child starts a thread.
int main(int arguments, char**) {
  double_repeatedly(100);
  work_until_helped();
  {
    const std::jthread second_caller(double_repeatedly, 100);
    double_repeatedly(100);
  }
  if (arguments > 1) return 0;
  const pid_t child = fork();
  if (child == 0) {
    work_until_helped();
    _exit(0);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}
