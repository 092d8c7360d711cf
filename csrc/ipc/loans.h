// Lends a worker's ring to the allocators of NumPy and torch while a batch is collated, so that the
// result needs no copy.
#pragma once

#include <memory>
#include <vector>

#include "ipc/ring_writer.h"

namespace shmloader {

// Points to the ring of this worker, and is null in any other process. Threads that the user's
// script started may look while it is set. Only a new child of a fork may set it a second time.
class WorkerRing {
 public:
  void operator=(std::shared_ptr<RingWriter> ring) {
    owner_.swap(ring);
    ring_ = owner_.get();
  }
  operator RingWriter*() const { return ring_; }
  RingWriter* operator->() const { return ring_; }

 private:
  std::shared_ptr<RingWriter> owner_;
  std::atomic<RingWriter*> ring_{nullptr};
};
WorkerRing& worker_ring();

// Memory for a leaf that we fill ourselves. A large one comes from the ring if its batch will be
// sent.
LeaseRef allocate_leaf(uint64_t size);

namespace loans {

// While it lives, this thread makes a batch: one that will be sent through the worker's ring, or
// one for the process's own use. Only the first kind gets loans.
class Scope {
 public:
  explicit Scope(bool will_be_sent);
  Scope(const Scope&) = delete;
  ~Scope();

  const bool is_sent;

 private:
  const Scope* const outer_;
};

// Whether this thread is making a batch for the process's own use.
bool batch_stays_here();

// These stand in for an allocator's own functions, which they call for what is not lent. Memory
// from `allocate` must go to one of the other two.
void* allocate(size_t size, void* (*from_heap)(size_t));
// For memory whose heap is malloc's.
void* reallocate(void* data, size_t size) noexcept;
void release(void* data, void (*to_heap)(void*)) noexcept;

// Gives the places of a batch's leaves, as it is sent. A collate tends to repeat itself, so the
// ring lends to the next one only for the allocations that led to these. Its temporaries are
// faster on the heap, which reuses one block that is in the cache.
void note_sent(std::vector<std::string_view> leaves);

}  // namespace loans
}  // namespace shmloader
