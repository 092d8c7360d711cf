// Registers the device with torch, and exports the controls that support/accelerator.py calls.

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "operators.h"

namespace slow {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};

extern "C" {

void slow_register() {
  start_streams();
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

void slow_set_copy_seconds(double seconds) { copy_seconds = seconds; }

void slow_busy(double seconds) { enqueue(current_stream(), {.kind = kKernel, .seconds = seconds}); }

void slow_hold(int id) {
  Lock lock(mutex);
  Queue& queue = queues.at(id);
  const Mark gate{&queue.released, ++queue.holds};
  lock.unlock();
  enqueue(queue.stream, {.after = gate});
}

void slow_release(int id) {
  Lock lock(mutex);
  queues.at(id).released = queues.at(id).holds;
  changed.notify_all();
}

// Returns 0 past the end of the timeline.
int slow_span(int index, Span* span) {
  Lock lock(mutex);
  if (index >= std::ssize(timeline)) return 0;
  *span = timeline[index];
  return 1;
}

int64_t slow_switches_for_events() { return switches_for_events; }

int64_t slow_copies() { return copies; }

int64_t slow_async_copies() { return async_copies; }

int64_t slow_live_bytes() {
  Lock lock(mutex);
  return live_device_bytes;
}
}

}  // namespace slow
