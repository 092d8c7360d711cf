// Sets up a worker process: how it meets signals, when it dies, and its allocator.
#pragma once

#include <sys/types.h>

#include "worker_link.h"

namespace shmloader {

// Starts a thread that kills this process when the consumer dies, whatever the main thread is
// stuck in. (PR_SET_PDEATHSIG would fire when the consumer's starting *thread* ends.)
// `link` must never be destroyed.
void die_with_consumer(pid_t consumer, const Link& link);

// SIGINT does nothing: Ctrl-C is the consumer's to handle. SIGTERM follows Status::on_sigterm.
// Both have handlers rather than SIG_IGN, which a dataset's subprocesses would inherit.
void install_signal_handlers(pid_t consumer, const Link& link);

// Stops malloc from handing a batch's temporaries back to the OS only to fault them in again.
// Thresholds that the user set through the environment stay.
void keep_freed_memory();

}  // namespace shmloader
