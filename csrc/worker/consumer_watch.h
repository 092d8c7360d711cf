// What the OS tells a worker of its consumer's process. Linux and macOS tell it in different ways.
#pragma once

#include <sys/types.h>

#include <functional>

namespace shmloader {

// Starts to watch, and gives a function that sleeps until the consumer has died or has closed its
// end of `bell`. The bell alone would not do, because a process that the consumer forked may hold
// a copy. The function needs a thread that blocks all signals. The watch keeps a descriptor open.
std::function<void()> watch_consumer(pid_t consumer, int bell);

// Whether that process has a handler for SIGTERM now. It is async-signal-safe.
bool catches_sigterm(pid_t process);

}  // namespace shmloader
