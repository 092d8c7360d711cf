#include "ipc/loans.h"

#include <algorithm>
#include <cstdlib>
#include <unordered_map>

#include "memory/fork_lock.h"

namespace shmloader {
namespace {

constexpr size_t kMostTracked = 4096;
// The ring commits all that it lends, and a larger block may be a buffer that is barely used.
constexpr size_t kMostBytesOnTrust = 32 * kMiB;

thread_local const loans::Scope* current = nullptr;

// Guarded by ForkLock.
auto& lent = *new std::unordered_map<void*, LeaseRef>;
auto& made = *new std::vector<std::string_view>;  // The large allocations of this batch, in order.
auto& was_sent = *new std::vector<bool>;  // For each of those of the last batch that had any.

bool is_likely_to_be_sent(size_t size) {
  if (made.size() < was_sent.size()) return was_sent[made.size()];
  // A collate that has grown probably still makes its results last.
  return size <= kMostBytesOnTrust && (was_sent.empty() || was_sent.back());
}

void* borrow(size_t size) noexcept {
  ForkLock lock;
  try {
    if (LeaseRef lease = is_likely_to_be_sent(size) ? worker_ring()->allocate(size) : LeaseRef()) {
      LeaseRef& slot = lent[lease->data()];
      slot = std::move(lease);
      return slot->data();
    }
  } catch (const std::exception&) {
    // malloc's pages are lazy, and packing reports the shortage if the leaf has to travel.
  }
  return nullptr;
}

}  // namespace

WorkerRing& worker_ring() {
  static auto& ring = *new WorkerRing;
  return ring;
}

LeaseRef allocate_leaf(uint64_t size) {
  LeaseRef lease;
  if (size >= small_leaf_limit() && worker_ring() && !loans::batch_stays_here()) {
    lease = worker_ring()->allocate(size);
  }
  return lease ? lease : lease_from_heap(size);
}

namespace loans {

Scope::Scope(bool will_be_sent) : is_sent(will_be_sent), outer_(current) {
  if (is_sent) {
    if (!worker_ring()) throw std::logic_error("only a worker has a ring to lend");
    ForkLock lock;
    made.reserve(kMostTracked);
  }
  current = this;
}

Scope::~Scope() { current = outer_; }

bool batch_stays_here() { return current != nullptr && !current->is_sent; }

void* allocate(size_t size, void* (*from_heap)(size_t)) {
  if (size < small_leaf_limit() || current == nullptr || !current->is_sent) return from_heap(size);
  void* data = borrow(size);
  if (data == nullptr) data = from_heap(size);
  ForkLock lock;
  if (made.size() < made.capacity()) made.emplace_back(static_cast<char*>(data), size);
  return data;
}

void* reallocate(void* data, size_t size) noexcept {
  ForkLock lock;
  const auto found = lent.find(data);
  if (found == lent.end()) return std::realloc(data, size);
  void* moved = std::malloc(size);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, data, std::min(size, found->second->size()));
  lent.erase(found);
  return moved;
}

void release(void* data, void (*to_heap)(void*)) noexcept {
  if (data != nullptr && reinterpret_cast<uintptr_t>(data) % page_size() == 0) {
    ForkLock lock;
    if (lent.erase(data) != 0) return;
  }
  to_heap(data);
}

void note_sent(std::vector<std::string_view> leaves) {
  ForkLock lock;
  if (made.empty()) return;
  const auto by_address = [](std::string_view a, std::string_view b) {
    return a.data() < b.data();
  };
  std::sort(leaves.begin(), leaves.end(), by_address);
  was_sent.assign(made.size(), false);
  // Of allocations at one address, only the last can have lived to be sent.
  for (size_t i = made.size(); i-- > 0;) {
    const auto [first, end] = std::equal_range(leaves.begin(), leaves.end(), made[i], by_address);
    was_sent[i] =
        std::any_of(first, end, [&](auto leaf) { return leaf.size() > made[i].size() / 4; });
    leaves.erase(first, end);
  }
  made.clear();
}

}  // namespace loans
}  // namespace shmloader
