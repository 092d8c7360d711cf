#include "ipc/worker_link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <climits>
#include <cmath>
#include <system_error>

namespace shmloader {
namespace {

constexpr uint64_t kResultBytes = 64 * 1024;

}  // namespace

// The file holds this, then the result buffer, then the task buffer.
struct Link::Shared {
  Status status;
  ChannelState results, tasks;
  struct {
    alignas(64) std::atomic<bool> asleep;
  } sides[2];

  std::atomic<bool>& asleep(bool worker) { return sides[worker].asleep; }

  Channel sent_by(bool worker, uint64_t file_size) {
    char* buffers = reinterpret_cast<char*>(this + 1);
    if (worker) return {&results, buffers, kResultBytes};
    return {&tasks, buffers + kResultBytes, file_size - sizeof(Shared) - kResultBytes};
  }
};

double monotonic_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

SharedFile Link::create_file(uint64_t task_bytes) {
  const uint64_t size = round_up(sizeof(Shared) + kResultBytes + task_bytes, page_size());
  SharedFile file = SharedFile::create(size);
  file.commit({0, size});
  return file;
}

Link::Link(Side side, const SharedFile& file, Fd bell)
    : side_(side),
      bell_(std::move(bell)),
      mapping_(file, {0, file.size()}),
      shared_(*reinterpret_cast<Shared*>(mapping_.at(0))),
      out_(shared_.sent_by(side == Side::kWorker, mapping_.span().size)),
      in_(shared_.sent_by(side != Side::kWorker, mapping_.span().size)) {
  fcntl(bell_.get(), F_SETFL, O_NONBLOCK);  // On macOS, send() may block in spite of MSG_DONTWAIT.
}

Status& Link::status() const { return shared_.status; }

void Link::wake_peer() {
  std::atomic<bool>& asleep = shared_.asleep(side_ != Side::kWorker);
  // A failure means that the peer is gone, or has unread wake-ups already.
  if (asleep && asleep.exchange(false)) ::send(bell(), "", 1, MSG_NOSIGNAL);
}

void Link::send(std::string_view head, std::string_view body) {
  const double sent_at = monotonic_seconds();
  std::lock_guard lock(mutex_);
  out_.flush();
  out_.post(std::string(bytes_of(sent_at)).append(head), body);
  wake_peer();
}

std::optional<double> Link::pump() {
  std::lock_guard lock(mutex_);
  const bool sent = out_.flush();
  const bool made_room = in_.pull();
  if (sent || (made_room && in_.sender_wants_room())) wake_peer();
  if (in_.peek() == nullptr) return std::nullopt;
  double sent_at;
  std::memcpy(&sent_at, in_.peek()->data(), sizeof sent_at);
  return sent_at;
}

std::optional<std::string> Link::receive() {
  pump();
  std::lock_guard lock(mutex_);
  if (in_.peek() == nullptr) return std::nullopt;
  std::string message = in_.take();
  message.erase(0, sizeof(double));
  return message;
}

void Link::request_stop() {
  status().stop = true;
  wake_peer();
}

void Link::request_trim() {
  status().trim = true;
  wake_peer();
}

bool Link::has_room_for(uint64_t size) {
  std::lock_guard lock(mutex_);
  return out_.has_room_for(sizeof(double) + size);
}

bool Link::hung_up() const {
  pollfd end{bell(), POLLIN, 0};
  return poll(&end, 1, 0) > 0 && (end.revents & (POLLHUP | POLLERR)) != 0;
}

// `check` returns the result, or nothing to go on sleeping. No wake-up is lost: the peer changes
// its state and then reads our flag, while we set the flag and then check its state.
template <class Check>
int Link::sleep_until(const std::vector<Link*>& links, double timeout_s, Check check) {
  if (const std::optional<int> result = check()) return *result;
  if (timeout_s == 0) return kTimedOut;
  const double deadline = monotonic_seconds() + timeout_s;
  const auto set_asleep = [&](bool asleep) {
    for (Link* link : links) link->shared_.asleep(link->side_ == Side::kWorker) = asleep;
  };
  std::vector<pollfd> bells;
  for (Link* link : links) bells.push_back({link->bell(), POLLIN, 0});
  for (;;) {
    set_asleep(true);
    std::optional<int> result = check();
    if (!result) {
      const double left_ms =
          std::clamp<double>(std::ceil((deadline - monotonic_seconds()) * 1000), 0, INT_MAX);
      const int rung = poll(bells.data(), static_cast<nfds_t>(bells.size()),
                            timeout_s < 0 ? -1 : static_cast<int>(left_ms));
      if (rung < 0 && errno != EINTR) {
        throw std::system_error(errno, std::generic_category(), "shmloader cannot wait");
      }
      if (rung <= 0) result = rung == 0 ? kTimedOut : kInterrupted;
      set_asleep(false);
      for (const pollfd& bell : bells) {
        if (rung <= 0 || bell.revents == 0) continue;
        char rings[64];
        const ssize_t size = recv(bell.fd, rings, sizeof rings, 0);
        if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR)) result = kHungUp;
      }
      if (!result) result = check();
    }
    if (result) {
      set_asleep(false);
      return *result;
    }
  }
}

int Link::wait_for_message(const std::vector<Link*>& links, double timeout_s) {
  return sleep_until(links, timeout_s, [&] {
    std::optional<int> first;
    double first_sent_at = 0;
    for (size_t i = 0; i < links.size(); ++i) {
      const std::optional<double> sent_at = links[i]->pump();
      if (sent_at && (!first || *sent_at < first_sent_at)) {
        first = static_cast<int>(i);
        first_sent_at = *sent_at;
      }
    }
    return first;
  });
}

int Link::wait_for_task() {
  return sleep_until({this}, -1, [&]() -> std::optional<int> {
    if (status().stop) return kHungUp;
    if (status().trim && status().trim.exchange(false)) return kAskedToTrim;
    if (pump()) return 0;
    return std::nullopt;
  });
}

int Link::wait_until_sent() {
  return sleep_until({this}, -1, [&]() -> std::optional<int> {
    if (status().stop) return kHungUp;
    std::lock_guard lock(mutex_);
    if (out_.flush()) wake_peer();
    if (!out_.has_backlog()) return 0;
    return std::nullopt;
  });
}

}  // namespace shmloader
