// Reuses the private memory of large batches, whose fresh pages cost more than filling them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "memory/lease.h"

namespace shmloader {

// Its blocks are malloc's own, aligned to a page. ForkLock guards it, and any thread may use it.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  // malloc reuses smaller blocks well enough.
  static constexpr size_t kLeastBytes = 1 << 20;

  ~Recycler() { clear(); }

  // Empty if malloc fails.
  LeaseRef allocate(size_t size);
  // A returned block is kept while the spare ones are within twice what a batch has taken.
  void begin_batch() noexcept;
  // Frees the spare blocks, and until the next batch each that returns.
  void clear() noexcept;

 private:
  class BlockLease;
  void take_back(void* block, size_t capacity, size_t used) noexcept;
  void free_smallest() noexcept;

  std::multimap<size_t, void*> spare_;  // By capacity.
  size_t spare_bytes_ = 0;
  size_t slack_bytes_ = 0;  // Of blocks in use, beyond what was asked for.
  size_t batch_bytes_ = 0;
  size_t peak_bytes_ = 0;  // Of recent batches. It fades.
};

}  // namespace shmloader
