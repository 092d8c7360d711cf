// Streams: queues of work that run in order, each on a thread of its own.
#pragma once

#include <c10/core/Stream.h>
#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace slow {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDevices = 2;
using Lock = std::unique_lock<std::mutex>;

// A value that a counter will reach: an event, a gate, or the last use of a block.
struct Mark {
  const uint64_t* counter = nullptr;
  uint64_t target = 0;
  bool reached() const { return !counter || *counter >= target; }
};

enum Kind : int64_t { kUnlisted = -1, kCopy, kKernel };

struct Task {
  Mark after{};
  Kind kind = kUnlisted;
  double seconds = 0;
  std::function<void()> work{};
};

struct Span {
  int64_t kind, stream;
  double start, end;
};

struct Queue {
  c10::Stream stream;
  std::deque<Task> tasks{};
  uint64_t queued = 0, done = 0, holds = 0, released = 0;
  Mark tail() const { return {&done, queued}; }
};

// State is never destroyed, because tensors and threads can outlive static destructors.
inline auto& mutex = *new std::mutex;  // Guards the streams, every Mark's counter and the pools.
inline auto& changed = *new std::condition_variable;
inline auto& queues = *new std::deque<Queue>;  // Indexed by stream id.
inline auto& timeline = *new std::vector<Span>;
inline int threads = 0;
inline bool exiting = false, forked = false;

inline void refuse_if_forked() {
  TORCH_CHECK(!forked, "The slow device cannot be used in a forked process");
}

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The thread ends when its queue is empty, so an idle device adds no threads to a leak check.
inline void drain(Queue* queue) {
  Lock lock(mutex);
  while (!queue->tasks.empty()) {
    Task& task = queue->tasks.front();
    changed.wait(lock, [&] { return exiting || task.after.reached(); });
    const double start = now();
    if (changed.wait_for(lock, std::chrono::duration<double>(task.seconds), [] { return exiting; }))
      break;
    lock.unlock();
    if (task.work) task.work();
    lock.lock();
    if (task.kind != kUnlisted) timeline.push_back({task.kind, queue->stream.id(), start, now()});
    queue->tasks.pop_front();
    ++queue->done;
    changed.notify_all();
  }
  --threads;
  changed.notify_all();
}

inline Mark enqueue(c10::Stream stream, Task task) {
  refuse_if_forked();
  Lock lock(mutex);
  Queue& queue = queues.at(stream.id());
  if (queue.tasks.empty()) {
    std::thread(drain, &queue).detach();
    ++threads;
  }
  queue.tasks.push_back(std::move(task));
  ++queue.queued;
  return queue.tail();
}

inline Mark tail(c10::Stream stream) {
  Lock lock(mutex);
  return queues.at(stream.id()).tail();
}

inline bool query(Mark mark) {
  Lock lock(mutex);
  return mark.reached();
}

inline void wait(Mark mark) {
  refuse_if_forked();
  Lock lock(mutex);
  changed.wait(lock, [&] { return mark.reached(); });
}

inline c10::Stream new_stream(c10::DeviceIndex device) {
  Lock lock(mutex);
  const c10::Stream stream(c10::Stream::UNSAFE, {kType, device}, queues.size());
  return queues.emplace_back(Queue{stream}).stream;
}

inline void start_streams() {
  // A device's default stream has the device's index as its id.
  for (c10::DeviceIndex device = 0; device < kDevices; ++device) new_stream(device);
  // A child may free tensors that it inherited, so it must not inherit a locked mutex.
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                 [] {
                   forked = true;
                   mutex.unlock();
                 });
  // Queued work is dropped, but a running copy has to leave torch before torch is torn down.
  std::atexit([] {
    if (forked) return;
    Lock lock(mutex);
    exiting = true;
    changed.notify_all();
    changed.wait(lock, [] { return threads == 0; });
  });
}

}  // namespace slow
