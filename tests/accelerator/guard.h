// Each thread's current device and streams, and the interface behind torch.Stream and torch.Event.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <utility>

#include "streams.h"

namespace slow {

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kDevices] = {0, 1};

// CUDA switches to an event's device and back, which makes a context on the current device.
inline std::atomic<int64_t> switches_for_events{0};
inline void note_event_of(c10::DeviceIndex device) {
  if (device != current_device) ++switches_for_events;
}

inline c10::DeviceIndex index_of(c10::Device device) {
  TORCH_CHECK(device.index() < kDevices, "There is no device ", device);
  return device.has_index() ? device.index() : current_device;
}

inline c10::Stream current_stream(c10::Device device = kType) {
  const auto index = index_of(device);
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, current_streams[index]);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return kType; }
  Index deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current_device, index_of(device))};
  }
  void synchronizeDevice(Index device) const override {
    std::vector<Mark> marks;
    {
      Lock lock(mutex);
      for (const Queue& queue : queues)
        if (queue.stream.device_index() == index_of({kType, device})) marks.push_back(queue.tail());
    }
    for (Mark mark : marks) wait(mark);
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getNewStream(Device device, int) const override { return new_stream(index_of(device)); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::UNSAFE, {kType, index_of(device)}, index_of(device));
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = current_stream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream& stream) const override { return query(tail(stream)); }
  void synchronizeStream(const Stream& stream) const override { wait(tail(stream)); }

  // An event is null until it is first recorded.
  static Mark mark_of(void* event) { return event ? *static_cast<Mark*>(event) : Mark{}; }
  void record(void** event, const Stream& stream, Index device, c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "The event is another device's");
    note_event_of(stream.device_index());
    if (!*event) *event = new Mark;
    *static_cast<Mark*>(*event) = tail(stream);
  }
  void block(void* event, const Stream& stream) const override {
    note_event_of(stream.device_index());
    enqueue(stream, {.after = mark_of(event)});
  }
  bool queryEvent(void* event) const override { return query(mark_of(event)); }
  void synchronizeEvent(void* event) const override { wait(mark_of(event)); }
  void destroyEvent(void* event, Index device) const noexcept override {
    note_event_of(device);
    delete static_cast<Mark*>(event);
  }
};

}  // namespace slow
