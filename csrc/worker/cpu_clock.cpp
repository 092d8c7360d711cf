#include "worker/cpu_clock.h"

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <utility>

namespace shmloader {

CpuClock::Split CpuClock::add_busy(double seconds) {
  constexpr double kLeastSeconds = 0.005;
  if ((busy_s_ += seconds) < kLeastSeconds) return {};
  const double cpu_now = process_cpu_seconds(), queued_now = seconds_queued_for_a_core();
  const double cpu = cpu_now - std::exchange(cpu_s_, cpu_now);
  const double queued = std::max(0.0, queued_now - std::exchange(queued_s_, queued_now));
  return {cpu, std::max(0.0, std::exchange(busy_s_, 0) - cpu - queued)};
}

double CpuClock::process_cpu_seconds() {
  timespec now{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

// Only Linux tells. Elsewhere, waiting for a core counts as being blocked.
double CpuClock::seconds_queued_for_a_core() {
  unsigned long long nanoseconds = 0;
  if (std::FILE* file = std::fopen("/proc/self/schedstat", "re")) {
    if (std::fscanf(file, "%*u %llu", &nanoseconds) != 1) nanoseconds = 0;
    std::fclose(file);
  }
  return static_cast<double>(nanoseconds) * 1e-9;
}

}  // namespace shmloader
