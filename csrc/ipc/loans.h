// Lends memory to the allocators of NumPy and torch while a batch is collated: a worker's ring, so
// that the result needs no copy, or else a recycler's blocks, so that it needs no fresh pages.
#pragma once

#include <memory>
#include <vector>

#include "ipc/ring_writer.h"
#include "memory/recycler.h"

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

// Memory for a leaf that we fill ourselves. A large one comes from this thread's lender, or from
// the ring if this is a worker.
LeaseRef allocate_leaf(uint64_t size);

namespace loans {

// While it lives, this thread's large allocations are lent: by `recycler`, or if that is null by
// the worker's ring.
class Scope {
 public:
  explicit Scope(Recycler* recycler);
  Scope(const Scope&) = delete;
  ~Scope();

  Recycler* const recycler;

 private:
  const Scope* const outer_;
};

// Whether this thread is in a scope that has a recycler.
bool are_recycled();

// These stand in for the C library's. An alignment of 0 is malloc's. Memory from `allocate` must go
// to one of the other two.
void* allocate(size_t size, size_t alignment) noexcept;
void* reallocate(void* data, size_t size) noexcept;
void release(void* data) noexcept;

// Gives the places of a batch's leaves, as it is sent. A collate tends to repeat itself, so the
// ring lends to the next one only for the allocations that led to these. Its temporaries are
// faster on the heap, which reuses one block that is in the cache.
void note_sent(std::vector<std::string_view> leaves);

}  // namespace loans
}  // namespace shmloader
