// The one lock over this process's rings. No other process shares it.
#pragma once

#include <mutex>

namespace shmloader {

// fork() takes it too (ring.cpp), so a child never sees a ring half changed. It is recursive
// because ending a lease takes it. Never call Python or wait for the GIL while holding it.
class ForkLock {
 public:
  ForkLock() { mutex().lock(); }
  ForkLock(const ForkLock&) = delete;
  ForkLock& operator=(const ForkLock&) = delete;
  ~ForkLock() { mutex().unlock(); }

  static std::recursive_mutex& mutex() {
    static auto* mutex = new std::recursive_mutex;  // Never freed: leases may end during exit.
    return *mutex;
  }
};

}  // namespace shmloader
