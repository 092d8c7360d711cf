#include "worker/lifeline.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>

#include "memory/quiet_thread.h"
#include "worker/consumer_watch.h"
#include "worker/stack_requests.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace shmloader {
namespace {

// Each is set once, before the thread or handler that reads it.
[[maybe_unused]] bool keeps_freed_memory = false;
auto& consumer_has_ended = *new std::function<bool()>;
struct {
  pid_t worker, consumer;
  Status* status;
  void (*interrupt)();
} signals;

void* watch(void*) {
  while (!consumer_has_ended()) stack_requests::serve();
  kill(getpid(), SIGKILL);
  return nullptr;
}

bool survives(int number, const siginfo_t& info) {
  if (getpid() != signals.worker) return false;  // A process that the dataset forked.
  if (number == SIGINT) {
    Status& status = *signals.status;
    if (status.interrupted.exchange(true) && status.stop && !status.cleaning_up)
      signals.interrupt();
    return true;
  }
  if (info.si_pid == signals.worker) return false;
  // A trainer that handles SIGTERM wants to finish its step, and the whole group got the signal.
  const OnSigterm policy = signals.status->on_sigterm;
  return policy == OnSigterm::kIgnore ||
         (policy != OnSigterm::kDie && catches_sigterm(signals.consumer));
}

void handle(int number, siginfo_t* info, void*) {
  const int saved_errno = errno;
  if (!survives(number, *info)) {
    signal(number, SIG_DFL);
    raise(number);
  }
  errno = saved_errno;
}

}  // namespace

void die_with_consumer(pid_t consumer, const Link& link) {
  consumer_has_ended = watch_consumer(consumer, link.bell());
  const int error = start_quiet_thread(watch);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(),
                            "a worker needs one more thread; raise `ulimit -u` or `ulimit -v`");
  }
}

void meet_signals_for(pid_t consumer, const Link& link, void (*interrupt)()) {
  signals.interrupt = interrupt;
  signals.worker = getpid();
  signals.status = &link.status();
  signals.consumer = consumer;
}

void install_handler(int number) {
  struct sigaction action = {};
  action.sa_sigaction = handle;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(number, &action, nullptr);
}

void keep_freed_memory() {
#ifdef __GLIBC__
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  if (std::getenv("MALLOC_TRIM_THRESHOLD_") || std::getenv("MALLOC_MMAP_THRESHOLD_") ||
      (tunables && std::strstr(tunables, "_threshold"))) {
    return;
  }
  keeps_freed_memory = true;
  mallopt(M_MMAP_THRESHOLD, 32 * kMiB);  // The most that glibc accepts.
  mallopt(M_TRIM_THRESHOLD, 256 * kMiB);
#endif
}

void return_freed_memory() {
#ifdef __GLIBC__
  if (keeps_freed_memory) malloc_trim(0);
#endif
}

}  // namespace shmloader
