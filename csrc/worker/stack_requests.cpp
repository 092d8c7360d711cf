#include "worker/stack_requests.h"

#include "memory/quiet_thread.h"

namespace shmloader::stack_requests {
namespace {

enum Progress { kNone, kWaitingForGil, kOverdue };

std::atomic<Progress> progress{kNone};
std::atomic<std::atomic<bool>*> is_wanted{nullptr};
void (*show_stack)();  // Set before `is_wanted`.

void* take(void*) {
  progress = kWaitingForGil;
  show_stack();
  return nullptr;
}

void raise_on_this_thread(int number) {
  sigset_t one;
  sigemptyset(&one);
  sigaddset(&one, number);
  pthread_sigmask(SIG_UNBLOCK, &one, nullptr);
  pthread_kill(pthread_self(), number);
  pthread_sigmask(SIG_BLOCK, &one, nullptr);
}

bool advance(Progress from, Progress to) { return progress.compare_exchange_strong(from, to); }

}  // namespace

void listen(std::atomic<bool>& wanted, void (*show)()) {
  show_stack = show;
  is_wanted = &wanted;
}

bool claim() { return progress.exchange(kNone) != kNone; }

void serve() {
  if (advance(kOverdue, kNone)) raise_on_this_thread(SIGURG);
  advance(kWaitingForGil, kOverdue);
  if (std::atomic<bool>* wanted = is_wanted; wanted && wanted->exchange(false)) {
    start_quiet_thread(take);
  }
}

}  // namespace shmloader::stack_requests
