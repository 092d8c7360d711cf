// The one lock over this process's rings and loans. No other process shares it.
#pragma once

#include <pthread.h>

#include <mutex>
#include <new>

namespace shmloader {

// fork() takes it too, so a child never sees a ring half changed. It is recursive
// because ending a lease takes it. Never call Python or wait for the GIL while holding it.
class ForkLock {
 public:
  ForkLock() { mutex().lock(); }
  ForkLock(const ForkLock&) = delete;
  ForkLock& operator=(const ForkLock&) = delete;
  ~ForkLock() { mutex().unlock(); }

  static std::recursive_mutex& mutex() {
    // Never freed: leases may end during exit.
    static auto* made = [] {
      auto* fresh = new std::recursive_mutex;
      // In the child, its owner is a thread of the parent.
      pthread_atfork([] { mutex().lock(); }, [] { mutex().unlock(); },
                     [] { new (&mutex()) std::recursive_mutex; });
      return fresh;
    }();
    return *made;
  }
};

}  // namespace shmloader
