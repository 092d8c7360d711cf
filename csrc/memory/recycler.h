// Reuses the private memory of large batches, whose fresh pages cost more than filling them.
#pragma once

#include <cstdint>
#include <map>

#include "memory/lease.h"

namespace shmloader {

// Its blocks are malloc's own, aligned to a page. ForkLock guards it, and any thread may use it.
// There is one for the process, so that loaders that are left in mid-epoch do not add up.
class Recycler {
 public:
  // malloc reuses smaller blocks well enough.
  static constexpr size_t kLeastBytes = 1 << 20;

  static Recycler& instance();

  // Empty if malloc fails.
  LeaseRef allocate(size_t size);
  // A returned block is kept while the spare ones are about twice what a batch needs at once.
  void begin_batch() noexcept;
  // Frees the spare blocks, and until the next batch each that returns.
  void clear() noexcept;

 private:
  class BlockLease;
  void take_back(void* block, size_t capacity, size_t used, uint64_t batch) noexcept;
  size_t most_spare_bytes() const { return 2 * peak_bytes_ + peak_bytes_ / 4; }
  void free_smallest() noexcept;

  std::multimap<size_t, void*> spare_;  // By capacity.
  size_t spare_bytes_ = 0;
  size_t slack_bytes_ = 0;  // Of blocks in use, beyond what was asked for.
  uint64_t batch_number_ = 0;
  size_t batch_bytes_ = 0;  // Taken since this batch began, and not returned.
  size_t peak_bytes_ = 0;   // Of recent batches. It fades.
};

}  // namespace shmloader
