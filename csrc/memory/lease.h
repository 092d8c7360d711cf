// Counted ownership of the memory behind one leaf.
#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

namespace shmloader {

constexpr size_t kAlignment = 64;

// The memory stays valid and unshared until the last reference goes, on whichever thread.
class Lease {
 public:
  char* data() const { return data_; }
  size_t size() const { return size_; }
  bool is_unique() const { return references_.load(std::memory_order_acquire) == 1; }

  void retain() { references_.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept {
    // Pairs with the other holders' releases, so that their writes precede reuse.
    if (references_.fetch_sub(1, std::memory_order_acq_rel) == 1) end();
  }
  // Adds a reference unless the last one is already gone.
  bool try_retain() {
    size_t seen = references_.load(std::memory_order_relaxed);
    while (seen != 0 && !references_.compare_exchange_weak(seen, seen + 1)) {
    }
    return seen != 0;
  }

 protected:
  Lease(char* data, size_t size) : data_(data), size_(size) {}
  ~Lease() = default;
  // Gives up the memory and deletes the lease.
  virtual void end() noexcept = 0;

 private:
  std::atomic<size_t> references_{1};
  char* const data_;
  const size_t size_;
};

class LeaseRef {
 public:
  LeaseRef() = default;
  // Takes over one reference.
  explicit LeaseRef(Lease* lease) : lease_(lease) {}
  LeaseRef(const LeaseRef& other) : lease_(other.lease_) {
    if (lease_) lease_->retain();
  }
  LeaseRef(LeaseRef&& other) noexcept : lease_(other.leak()) {}
  LeaseRef& operator=(LeaseRef other) noexcept {
    std::swap(lease_, other.lease_);
    return *this;
  }
  ~LeaseRef() {
    if (lease_) lease_->release();
  }

  explicit operator bool() const { return lease_ != nullptr; }
  Lease* operator->() const { return lease_; }
  Lease* get() const { return lease_; }
  // Hands the reference to the caller, who must release it.
  Lease* leak() { return std::exchange(lease_, nullptr); }

 private:
  Lease* lease_ = nullptr;
};

// Private, aligned memory. Throws Shortage.
LeaseRef lease_from_heap(size_t size);
// From now on, malloc is asked to give its free pages back once many small leases have ended.
void let_leases_trim_heap();

// All of the shared file `fd`, which the caller may then close.
LeaseRef lease_file(int fd);

}  // namespace shmloader
