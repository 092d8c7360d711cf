#include "worker/consumer_watch.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>

#ifdef __APPLE__

#include <sys/event.h>
#include <sys/sysctl.h>

#include <climits>
#include <system_error>

namespace shmloader {

// poll() cannot wait for a hang-up alone here: it watches nothing for a descriptor with no events.
std::function<bool()> watch_consumer(pid_t consumer, int bell) {
  struct kevent ends[2];
  EV_SET(&ends[0], consumer, EVFILT_PROC, EV_ADD, NOTE_EXIT, 0, nullptr);
  // With so high a mark, the bell's wake-ups do not reach this queue.
  EV_SET(&ends[1], bell, EVFILT_READ, EV_ADD | EV_CLEAR, NOTE_LOWAT, INT_MAX, nullptr);
  const int queue = kqueue();
  if (queue < 0 || kevent(queue, ends, 2, nullptr, 0, nullptr) < 0) {
    if (errno == ESRCH) return [] { return true; };
    throw std::system_error(errno, std::generic_category(), "a worker cannot watch its consumer");
  }
  return [queue] {
    const timespec timeout = {0, 250'000'000};
    struct kevent end = {};
    return kevent(queue, nullptr, 0, &end, 1, &timeout) > 0 &&
           (end.filter == EVFILT_PROC || (end.flags & EV_EOF) != 0);
  };
}

bool catches_sigterm(pid_t process) {
  int name[] = {CTL_KERN, KERN_PROC, KERN_PROC_PID, process};
  kinfo_proc info = {};
  size_t size = sizeof info;
  return sysctl(name, 4, &info, &size, nullptr, 0) == 0 &&
         sigismember(&info.kp_proc.p_sigcatch, SIGTERM);
}

}  // namespace shmloader

#else

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>

#include <charconv>
#include <cstring>

#include "memory/region.h"

// The headers of a system with glibc 2.28 lack it, and a wheel that is built there runs on newer
// kernels. Every architecture but Alpha and MIPS has this number.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

namespace shmloader {

std::function<bool()> watch_consumer(pid_t consumer, int bell) {
  const pid_t parent = getppid();
  const int pidfd = static_cast<int>(syscall(SYS_pidfd_open, consumer, 0));
  if (pidfd < 0 && errno == ESRCH) return [] { return true; };
  return [=] {
    pollfd ends[] = {{bell, 0, 0}, {pidfd, POLLIN, 0}};
    return poll(ends, 2, 250) > 0 || (pidfd < 0 && getppid() != parent);
  };
}

bool catches_sigterm(pid_t process) {
  char path[32] = "/proc/";
  std::strcpy(std::to_chars(path + std::strlen(path), path + 20, process).ptr, "/status");
  const Fd file(open(path, O_RDONLY | O_CLOEXEC));
  char text[8192];
  const ssize_t size = read(file.get(), text, sizeof text - 1);
  if (size <= 0) return false;
  text[size] = '\0';
  const char* mask = std::strstr(text, "SigCgt:");
  const char* end = mask ? std::strchr(mask, '\n') : nullptr;
  if (end == nullptr) return false;
  const char digit = end[-1 - (SIGTERM - 1) / 4];
  return ((digit <= '9' ? digit - '0' : digit - 'a' + 10) >> (SIGTERM - 1) % 4) & 1;
}

}  // namespace shmloader

#endif
