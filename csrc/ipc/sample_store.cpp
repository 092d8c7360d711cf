#include "ipc/sample_store.h"

#include <algorithm>
#include <cstring>

#include "memory/copy.h"
#include "memory/headroom.h"

namespace shmloader {
namespace {

uint64_t data_start_for(uint64_t slot_count) {
  return round_up(sizeof(SampleStore::Header) + slot_count * sizeof(uint64_t), page_size());
}

}  // namespace

SharedFile SampleStore::create_file(uint64_t slot_count, uint64_t max_bytes) {
  const uint64_t start = data_start_for(slot_count);
  const uint64_t most = std::max(largest_file_size(), start);
  SharedFile file = SharedFile::create(start + std::min(max_bytes, most - start));
  // Touching a page of a full /dev/shm would be a bus error. A memfd has no such limit.
  file.commit({0, file.is_memfd() ? page_size() : start});
  reinterpret_cast<Header*>(Mapping(file, {0, page_size()}).at(0))->slot_count = slot_count;
  return file;
}

SampleStore::SampleStore(SharedFile file)
    : file_(std::move(file)),
      mapping_(file_, {0, file_.size()}),
      header_(*reinterpret_cast<Header*>(mapping_.at(0))),
      data_start_(data_start_for(header_.slot_count)) {}

std::atomic<uint64_t>& SampleStore::slot_at(uint64_t slot) const {
  return reinterpret_cast<std::atomic<uint64_t>*>(mapping_.at(sizeof(Header)))[slot];
}

std::optional<std::string_view> SampleStore::find(uint64_t slot) {
  const uint64_t offset = slot < header_.slot_count ? slot_at(slot).load() : 0;
  (offset != 0 ? header_.hits : header_.misses).fetch_add(1, std::memory_order_relaxed);
  if (offset == 0) return std::nullopt;
  uint64_t size;
  std::memcpy(&size, mapping_.at(offset), sizeof size);
  return std::string_view(mapping_.at(offset + sizeof size), size);
}

bool SampleStore::add(uint64_t slot, std::string_view bytes) {
  if (slot >= header_.slot_count) return false;
  if (slot_at(slot) != 0) return true;
  const uint64_t size = bytes.size(), needed = round_up(sizeof size + size, sizeof size);
  const uint64_t capacity = mapping_.span().size - data_start_;
  uint64_t used = header_.used_bytes;
  do {
    if (needed > capacity - used) {
      // One outsize sample says nothing of the rest.
      if (used > capacity / 2) header_.is_full = true;
      return false;
    }
  } while (!header_.used_bytes.compare_exchange_weak(used, used + needed));

  const Span span{data_start_ + used, needed};
  if (!commit(span)) {
    header_.is_full = true;
    return false;
  }
  std::memcpy(mapping_.at(span.offset), &size, sizeof size);
  copy_bytes(mapping_.at(span.offset + sizeof size), bytes.data(), size, size);
  uint64_t empty = 0;
  header_.entry_count += slot_at(slot).compare_exchange_strong(empty, span.offset);
  return true;
}

bool SampleStore::commit(Span span) {
  try {
    require_room_to_spare(span.size);
    if (!file_.try_commit(span)) return false;
  } catch (const Shortage&) {
    return false;
  }
  if (span.size >= 16 * page_size()) mapping_.prefault(whole_pages(span), false);
  return true;
}

}  // namespace shmloader
