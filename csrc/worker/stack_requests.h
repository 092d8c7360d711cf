// Shows a worker's Python stack to its consumer. A signal to the main thread would cut short a C
// library's sleep or wait, so other threads do it.
#pragma once

#include <atomic>

namespace shmloader::stack_requests {

// Once `wanted` is set, a new thread calls `show`. That takes the GIL and, if `claim()` is true
// then, writes the stack.
void listen(std::atomic<bool>& wanted, void (*show)());
bool claim();

// For a thread that blocks all signals, to call a few times a second. If C code keeps the GIL from
// `show`, no frame can change, and this thread raises SIGURG so that faulthandler runs on it.
void serve();

}  // namespace shmloader::stack_requests
