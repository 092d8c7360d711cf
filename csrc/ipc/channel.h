// A one-way stream of messages of any size through shared memory, with one sender and one
// receiver. Neither side ever blocks or locks, so either may be killed at any instruction: a
// message that was cut short is never delivered.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace shmloader {

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Lives in shared memory, and starts as zeros. Every access is sequentially consistent, because
// Link pairs "store a counter, load the sleep flag" with "store the sleep flag, load a counter".
struct ChannelState {
  alignas(64) std::atomic<uint64_t> written;  // The sender's store publishes the bytes before it.
  std::atomic<bool> wants_room;               // The sender has a backlog.
  alignas(64) std::atomic<uint64_t> read;     // The receiver's store frees the bytes before it.
};
static_assert(sizeof(ChannelState) == 128);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

struct Channel {
  ChannelState* state;
  char* buffer;
  uint64_t capacity;
};

class Sender {
 public:
  explicit Sender(Channel channel) : channel_(channel) {}

  // Whether a message of `size` bytes would be sent whole, at once.
  bool has_room_for(uint64_t size) const { return !has_backlog() && sizeof size + size <= room(); }

  // Sends `head` and `body` as one message. What does not fit waits for flush(). If this throws,
  // nothing was sent.
  void post(std::string_view head, std::string_view body = {}) {
    const uint64_t size = head.size() + body.size();
    if (!has_room_for(size)) backlog_.reserve(backlog_.size() + sizeof size + size);
    for (std::string_view part : {bytes_of(size), head, body}) {
      if (!has_backlog()) part.remove_prefix(write(part));
      backlog_.append(part);
    }
    channel_.state->written = written_;
    if (has_backlog()) channel_.state->wants_room = true;
  }

  // Moves on as much of the backlog as fits; returns whether any did.
  bool flush() noexcept {
    if (!has_backlog()) return false;
    const size_t moved = write(std::string_view(backlog_).substr(flushed_));
    flushed_ += moved;
    channel_.state->written = written_;
    if (flushed_ > backlog_.size() / 2) {
      backlog_.erase(0, flushed_);
      flushed_ = 0;
    }
    if (!has_backlog()) {
      std::string().swap(backlog_);
      channel_.state->wants_room = false;
    }
    return moved > 0;
  }

  bool has_backlog() const { return !backlog_.empty(); }

 private:
  uint64_t room() const { return channel_.capacity - (written_ - channel_.state->read); }

  size_t write(std::string_view bytes) {
    const size_t size = std::min<uint64_t>(room(), bytes.size());
    if (size == 0) return 0;
    const uint64_t at = written_ % channel_.capacity;
    const size_t first = std::min<uint64_t>(size, channel_.capacity - at);
    std::memcpy(channel_.buffer + at, bytes.data(), first);
    std::memcpy(channel_.buffer, bytes.data() + first, size - first);
    written_ += size;
    return size;
  }

  Channel channel_;
  uint64_t written_ = 0;
  std::string backlog_;
  size_t flushed_ = 0;  // How much of backlog_ is already sent.
};

class Receiver {
 public:
  explicit Receiver(Channel channel) : channel_(channel) {}

  // Reads what has arrived of the next message; returns whether that made room for the sender.
  bool pull() {
    const uint64_t before = read_;
    if (fill(size_bytes_, sizeof(uint64_t))) {
      uint64_t size;
      std::memcpy(&size, size_bytes_.data(), sizeof size);
      complete_ = fill(message_, size);
    }
    if (read_ != before) channel_.state->read = read_;
    return read_ != before;
  }

  // The next message, if all of it has been pulled.
  const std::string* peek() const { return complete_ ? &message_ : nullptr; }

  std::string take() {
    std::string message;
    message.swap(message_);
    size_bytes_.clear();
    complete_ = false;
    return message;
  }

  bool sender_wants_room() const { return channel_.state->wants_room; }

 private:
  bool fill(std::string& into, uint64_t goal) {
    const size_t size = std::min<uint64_t>(goal - into.size(), channel_.state->written - read_);
    const uint64_t at = read_ % channel_.capacity;
    const size_t first = std::min<uint64_t>(size, channel_.capacity - at);
    into.reserve(goal);
    into.append(channel_.buffer + at, first).append(channel_.buffer, size - first);
    read_ += size;
    return into.size() == goal;
  }

  Channel channel_;
  uint64_t read_ = 0;
  std::string size_bytes_;
  std::string message_;
  bool complete_ = false;
};

}  // namespace shmloader
