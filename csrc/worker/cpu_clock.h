// Tells a worker's computing from its waiting, which the wall clock cannot.
#pragma once

namespace shmloader {

// For one thread at a time.
class CpuClock {
 public:
  struct Split {
    double cpu_s = 0;      // On any of the process's threads.
    double blocked_s = 0;  // Neither computing nor ready to: on storage, a lock or a sleep.
  };

  // Adds time that this thread spent on a task. Reading the OS's clocks costs microseconds, so
  // most calls for small tasks return zeros, and a later one makes up for them.
  Split add_busy(double seconds);

 private:
  static double process_cpu_seconds();
  static double seconds_queued_for_a_core();

  double busy_s_ = 0;
  double cpu_s_ = process_cpu_seconds();
  double queued_s_ = seconds_queued_for_a_core();
};

}  // namespace shmloader
