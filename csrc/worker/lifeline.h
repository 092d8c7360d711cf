// Sets up a worker process: how it meets signals, when it dies, and its allocator.
#pragma once

#include <sys/types.h>

#include "ipc/worker_link.h"

namespace shmloader {

// Starts a thread that kills this process when the consumer dies, whatever the main thread is
// stuck in. (PR_SET_PDEATHSIG would fire when the consumer's starting *thread* ends.)
// `link` must never be destroyed.
void die_with_consumer(pid_t consumer, const Link& link);

// Says whose worker this is, for install_handler. `interrupt` must be async-signal-safe.
void meet_signals_for(pid_t consumer, const Link& link, void (*interrupt)());
// For SIGINT or SIGTERM. Ctrl-C is the consumer's to handle, so SIGINT is only noted; if it comes
// again after a request to stop, it calls `interrupt`. SIGTERM follows Status::on_sigterm.
// Both get handlers rather than SIG_IGN, which a dataset's subprocesses would inherit.
void install_handler(int number);

// Stops malloc from handing a batch's temporaries back to the OS only to fault them in again.
// Thresholds that the user set through the environment stay.
void keep_freed_memory();
// Hands it back after all, for a worker that will be idle.
void return_freed_memory();

}  // namespace shmloader
