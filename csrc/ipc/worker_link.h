// The two channels between the consumer and one worker, and the wake-ups for both.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ipc/channel.h"
#include "memory/region.h"

namespace shmloader {

enum class Side { kConsumer, kWorker };

// What a worker does with a SIGTERM from another process.
enum class OnSigterm : uint32_t { kDieUnlessConsumerCatches, kIgnore, kDie };

// Words that both sides read at any time. In shared memory; starts as zeros.
struct Status {
  std::atomic<bool> stop;             // Consumer: finish the current sample and exit.
  std::atomic<bool> trim;             // Consumer: give your spare memory back to the OS.
  std::atomic<bool> stack_wanted;     // Consumer: write your Python stack.
  std::atomic<bool> interrupted;      // Worker: Ctrl-C was pressed during the current task.
  std::atomic<bool> cleaning_up;      // Worker: it is closing the dataset's generator or files.
  std::atomic<OnSigterm> on_sigterm;  // Consumer.
  std::atomic<bool> begun;            // Worker: it has its end of the link.
  std::atomic<bool> started;          // Worker: it is ready for its first task.
  std::atomic<uint64_t> claimed;      // Either: how many of the worker's tasks have an owner.
  // Worker: while it looks for a sample that crashes it, which of the batch it is on, from 1.
  std::atomic<int64_t> sample_number;
  // Worker: where its time has gone.
  alignas(64) std::atomic<double> fetch_s, collate_s, handoff_s, idle_s;
  // Worker: how much of that it computed, and how much it waited for anything but a core.
  std::atomic<double> cpu_s, blocked_s;
  std::atomic<uint64_t> results;

  // The worker claims a task to run it, the consumer to move it. Only one succeeds.
  bool claim(uint64_t ticket) { return claimed.compare_exchange_strong(ticket, ticket + 1); }
};
static_assert(std::atomic<double>::is_always_lock_free);

double monotonic_seconds();

// One end. Any thread may call any method, but only one may wait at a time.
class Link {
 public:
  enum Wake : int { kTimedOut = -1, kInterrupted = -2, kHungUp = -3, kAskedToTrim = -4 };

  // The memory for a new link whose task channel holds at least `task_bytes`.
  static SharedFile create_file(uint64_t task_bytes);
  // `bell` is one end of a stream socket pair. It carries wake-ups, never data.
  Link(Side side, const SharedFile& file, Fd bell);

  Status& status() const;
  int bell() const { return bell_.get(); }

  // Never blocks: later calls to any method send what did not fit.
  void send(std::string_view head, std::string_view body);
  std::optional<std::string> receive();
  // Whether `send` would send that many bytes whole, at once.
  bool has_room_for(uint64_t size);
  void request_stop();
  void request_trim();
  // Whether the peer has closed its end of the bell.
  bool hung_up() const;

  // Sleeps until one of `links` has a message, and returns the position of the one whose message
  // was sent first. Otherwise returns a Wake. A negative timeout never expires.
  static int wait_for_message(const std::vector<Link*>& links, double timeout_s);
  // Worker: sleep until there is a message, or until all is sent. A stop counts as kHungUp.
  int wait_for_task();
  int wait_until_sent();

 private:
  struct Shared;
  template <class Check>
  static int sleep_until(const std::vector<Link*>& links, double timeout_s, Check check);
  // Moves bytes both ways; returns when the next complete message was sent, if there is one.
  std::optional<double> pump();
  void wake_peer();

  const Side side_;
  const Fd bell_;
  const Mapping mapping_;
  Shared& shared_;
  std::mutex mutex_;  // Guards out_ and in_.
  Sender out_;
  Receiver in_;
};

}  // namespace shmloader
