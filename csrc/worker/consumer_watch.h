// What the OS tells a worker of its consumer's process. Linux and macOS tell it in different ways.
#pragma once

#include <sys/types.h>

#include <functional>

namespace shmloader {

// Starts to watch, and gives a function that sleeps for at most a quarter of a second. It returns
// true as soon as the consumer has died or has closed its end of `bell`. The bell alone would not
// do, because a process that the consumer forked may hold a copy. The watch keeps a descriptor
// open.
std::function<bool()> watch_consumer(pid_t consumer, int bell);

// Whether that process has a handler for SIGTERM now. It is async-signal-safe.
bool catches_sigterm(pid_t process);

}  // namespace shmloader
