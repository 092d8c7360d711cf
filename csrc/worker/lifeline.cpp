#include "worker/lifeline.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "memory/quiet_thread.h"

#ifdef __linux__
#include <sys/syscall.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace shmloader {
namespace {

// Each is set once, before the thread or handler that reads it.
struct {
  pid_t parent;
  int consumer_fd;
  int bell;
} watched;
struct {
  pid_t worker;
  Status* status;
  void (*interrupt)();
  char consumer_status_file[32];
} signals;

void* watch(void*) {
  // The bell hangs up when the consumer dies, unless a process that it forked holds a copy. Its
  // pidfd has no such gap; without one, look for a new parent now and then.
  pollfd ends[] = {{watched.bell, 0, 0}, {watched.consumer_fd, POLLIN, 0}};
  const int timeout_ms = watched.consumer_fd >= 0 ? -1 : 250;
  while (poll(ends, 2, timeout_ms) <= 0 && getppid() == watched.parent) {
  }
  kill(getpid(), SIGKILL);
  return nullptr;
}

// Reads the consumer's handler mask from /proc, with async-signal-safe calls only.
bool consumer_catches_sigterm() {
  const Fd file(open(signals.consumer_status_file, O_RDONLY | O_CLOEXEC));
  static char text[8192];
  const ssize_t size = read(file.get(), text, sizeof text - 1);
  if (size <= 0) return false;
  text[size] = '\0';
  const char* mask = std::strstr(text, "SigCgt:");
  const char* end = mask ? std::strchr(mask, '\n') : nullptr;
  if (end == nullptr) return false;
  const char digit = end[-1 - (SIGTERM - 1) / 4];
  return ((digit <= '9' ? digit - '0' : digit - 'a' + 10) >> (SIGTERM - 1) % 4) & 1;
}

bool survives(int number, const siginfo_t& info) {
  if (getpid() != signals.worker) return false;  // A process that the dataset forked.
  if (number == SIGINT) {
    if (signals.status->interrupted.exchange(true) && signals.status->stop) signals.interrupt();
    return true;
  }
  if (info.si_pid == signals.worker) return false;
  // A trainer that handles SIGTERM wants to finish its step, and the whole group got the signal.
  const OnSigterm policy = signals.status->on_sigterm;
  return policy == OnSigterm::kIgnore || (policy != OnSigterm::kDie && consumer_catches_sigterm());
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

void die_with_consumer([[maybe_unused]] pid_t consumer, const Link& link) {
  watched = {getppid(), -1, link.bell()};
#if defined(__linux__) && defined(SYS_pidfd_open)
  watched.consumer_fd = static_cast<int>(syscall(SYS_pidfd_open, consumer, 0));
  if (watched.consumer_fd < 0 && errno == ESRCH) kill(getpid(), SIGKILL);
#endif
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
  std::snprintf(signals.consumer_status_file, sizeof signals.consumer_status_file,
                "/proc/%d/status", consumer);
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
  mallopt(M_MMAP_THRESHOLD, 32 * kMiB);  // The most that glibc accepts.
  mallopt(M_TRIM_THRESHOLD, 256 * kMiB);
#endif
}

void return_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace shmloader
