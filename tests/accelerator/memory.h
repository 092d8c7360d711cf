// The caching allocators for device memory and pinned memory.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "guard.h"

namespace slow {

constexpr int kPoison = 0xA5;
constexpr c10::StreamId kHost = -1;

// Blocks are never given back to the system, so a late read finds wrong data and does not crash.
struct Block {
  char* data;
  size_t size;
  c10::StreamId home;  // The stream that it was allocated on, or kHost for pinned memory.
  std::set<c10::StreamId> recorded{};
  std::vector<Mark> uses{};  // It is not reused before all of these are reached.
};

inline auto& blocks = *new std::map<const char*, Block>;
inline auto& freed = *new std::map<std::pair<c10::StreamId, size_t>, std::vector<Block*>>;
inline int64_t live_device_bytes = 0;

// The caller holds the mutex.
inline Block* block_at(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  const auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return nullptr;
  Block& block = std::prev(next)->second;
  return address < block.data + block.size ? &block : nullptr;
}

inline bool is_pinned(const void* pointer) {
  Lock lock(mutex);
  const Block* block = block_at(pointer);
  return block && block->home == kHost;
}

inline void keep_until(const void* pointer, Mark mark) {
  Lock lock(mutex);
  if (Block* block = block_at(pointer)) block->uses.push_back(mark);
}

inline void record_stream(const void* pointer, c10::Stream stream) {
  Lock lock(mutex);
  Block* block = block_at(pointer);
  if (block && block->home != stream.id()) block->recorded.insert(stream.id());
}

inline Block* take(c10::StreamId home, size_t size) {
  Lock lock(mutex);
  if (home != kHost) live_device_bytes += size;
  auto& pool = freed[{home, size}];
  const auto found = std::find_if(pool.rbegin(), pool.rend(), [](const Block* block) {
    return std::all_of(block->uses.begin(), block->uses.end(), std::mem_fn(&Mark::reached));
  });
  const bool fresh = found == pool.rend();
  Block* block = fresh ? nullptr : *found;
  if (fresh) {
    auto* data = static_cast<char*>(c10::alloc_cpu(size));
    block = &blocks.emplace(data, Block{data, size, home}).first->second;
  } else {
    pool.erase(std::next(found).base());
    block->uses.clear();
  }
  lock.unlock();
  // A reused device block keeps its bytes: earlier work on its own stream may still need them.
  if (fresh || home == kHost) std::memset(block->data, kPoison, size);
  return block;
}

inline void give_back(void* data) {
  Lock lock(mutex);
  Block* block = block_at(data);
  for (auto id : std::exchange(block->recorded, {})) block->uses.push_back(queues[id].tail());
  if (block->home != kHost) live_device_bytes -= block->size;
  freed[{block->home, block->size}].push_back(block);
}

template <bool pinned>
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    refuse_if_forked();
    const auto device = pinned ? c10::Device(c10::kCPU) : c10::Device(kType, current_device);
    if (size == 0) return {nullptr, device};
    char* data = take(pinned ? kHost : current_stream().id(), size)->data;
    return {data, data, give_back, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    if (!pinned) wait(tail(current_stream()));
    default_copy_data(to, from, size);
  }
};

inline auto& device_allocator = *new Allocator<false>;
inline auto& pinned_allocator = *new Allocator<true>;

}  // namespace slow
