#include "memory/recycler.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "memory/fork_lock.h"
#include "memory/region.h"

#ifdef __linux__
#include <malloc.h>
#endif

namespace shmloader {
namespace {

// A memory profiler may take over torch's calls of free(). Then the block that comes back to us
// may be another, at the address of one that we lent.
bool holds([[maybe_unused]] void* block, [[maybe_unused]] size_t size) {
#ifdef __linux__
  return malloc_usable_size(block) >= size;
#else
  return true;
#endif
}

}  // namespace

class Recycler::BlockLease final : public Lease {
 public:
  BlockLease(size_t size, size_t capacity, void* block)
      : Lease(static_cast<char*>(block), size), capacity_(capacity) {}

 private:
  void end() noexcept override {
    instance().take_back(data(), capacity_, size(), batch_);
    delete this;
  }

  const size_t capacity_;
  const uint64_t batch_ = instance().batch_number_;
};

Recycler& Recycler::instance() {
  static auto& recycler = *new Recycler;  // Never freed: leases may end during exit.
  return recycler;
}

LeaseRef Recycler::allocate(size_t size) {
  ForkLock lock;
  batch_bytes_ += size;
  peak_bytes_ = std::max(peak_bytes_, batch_bytes_);
  // A larger block will do, while batches that are kept waste little in all.
  const auto fit = spare_.lower_bound(size);
  if (fit != spare_.end() &&
      slack_bytes_ + (fit->first - size) <= std::max<uint64_t>(size, 32 * kMiB)) {
    const auto [capacity, block] = *fit;
    LeaseRef lease(new BlockLease(size, capacity, block));
    spare_.erase(fit);
    spare_bytes_ -= capacity;
    slack_bytes_ += capacity - size;
    return lease;
  }
  // The new block replaces smaller ones, so that the total follows what is in use at once.
  for (const size_t before = spare_bytes_;
       !spare_.empty() && spare_.begin()->first < size && before - spare_bytes_ < size;) {
    free_smallest();
  }
  void* block;
  if (posix_memalign(&block, page_size(), size) != 0) return {};
  std::unique_ptr<void, void (*)(void*)> unleased(block, std::free);
  LeaseRef lease(new BlockLease(size, size, block));
  unleased.release();
  return lease;
}

void Recycler::take_back(void* block, size_t capacity, size_t used, uint64_t batch) noexcept {
  ForkLock lock;
  if (batch == batch_number_) batch_bytes_ -= used;
  slack_bytes_ -= capacity - used;
  try {
    if (spare_bytes_ + capacity <= most_spare_bytes() && holds(block, capacity)) {
      spare_.emplace(capacity, block);
      spare_bytes_ += capacity;
      return;
    }
  } catch (const std::bad_alloc&) {
    // Then it is not kept.
  }
  std::free(block);
}

void Recycler::begin_batch() noexcept {
  ForkLock lock;
  ++batch_number_;
  batch_bytes_ = 0;
  peak_bytes_ -= peak_bytes_ / 32;
  while (spare_bytes_ > most_spare_bytes()) free_smallest();
}

void Recycler::free_smallest() noexcept {
  spare_bytes_ -= spare_.begin()->first;
  std::free(spare_.begin()->second);
  spare_.erase(spare_.begin());
}

void Recycler::clear() noexcept {
  ForkLock lock;
  peak_bytes_ = 0;
  begin_batch();
}

}  // namespace shmloader
