#include "memory/lease.h"

#include <cstdlib>
#include <memory>
#include <new>

#include "memory/headroom.h"
#include "memory/region.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace shmloader {
namespace {

// Bytes in heap leases now, and at most since the last trim. Races only blur when we check or trim.
std::atomic<uint64_t> heap_bytes{0}, heap_peak{0};
std::atomic<bool> may_trim{false};

// Lives at the start of its own allocation.
class HeapLease final : public Lease {
 public:
  HeapLease(char* data, size_t size) : Lease(data, size) {}

 private:
  void end() noexcept override {
    const bool small = size() < kMiB;
    const uint64_t left = heap_bytes -= size();
    std::free(this);
    // Many small leaves were kept and then dropped: malloc would hold on to their pages.
    const uint64_t peak = heap_peak;
    if (small && peak > 2 * left + 16 * kMiB) {
      heap_peak = left;
#ifdef __GLIBC__
      if (may_trim) malloc_trim(0);
#endif
    }
  }
};

class FileLease final : public Lease {
 public:
  explicit FileLease(std::unique_ptr<Mapping> mapping)
      : Lease(mapping->at(0), mapping->span().size), mapping_(std::move(mapping)) {}

 private:
  void end() noexcept override { delete this; }
  std::unique_ptr<Mapping> mapping_;
};

}  // namespace

LeaseRef lease_from_heap(size_t size) {
  if (const uint64_t after = heap_bytes + size, peak = heap_peak; after > peak) {
    require_headroom(after - peak);
    heap_peak = after;
  }
  // Aligned by hand: older glibc cannot reuse the gaps that memalign leaves.
  void* block = std::malloc(sizeof(HeapLease) + kAlignment + size);
  if (block == nullptr) {
    throw Shortage(size, address_space_is_limited() ? "`ulimit -v` leaves no address space"
                                                    : "the system has no memory left");
  }
  heap_bytes += size;
  const auto start = reinterpret_cast<uintptr_t>(block);
  char* data =
      static_cast<char*>(block) + (round_up(start + sizeof(HeapLease), kAlignment) - start);
  return LeaseRef(new (block) HeapLease(data, size));
}

void let_leases_trim_heap() { may_trim = true; }

LeaseRef lease_file(int fd) {
  struct Borrowed : SharedFile {
    using SharedFile::SharedFile;
    ~Borrowed() { release(); }
  } file{Fd(fd)};
  return LeaseRef(new FileLease(std::make_unique<Mapping>(file, Span{0, file.size()})));
}

}  // namespace shmloader
