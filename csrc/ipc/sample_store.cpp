#include "ipc/sample_store.h"

#include <algorithm>
#include <cstring>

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

std::optional<std::string_view> SampleStore::find(uint64_t slot) const {
  const uint64_t offset = slot < header_.slot_count ? slot_at(slot).load() : 0;
  if (offset == 0) return std::nullopt;
  uint64_t size;
  std::memcpy(&size, mapping_.at(offset), sizeof size);
  return std::string_view(mapping_.at(offset + sizeof size), size);
}

bool SampleStore::add(uint64_t slot, const std::vector<std::string_view>& pieces, bool replaces) {
  if (slot >= header_.slot_count) return false;
  uint64_t before = slot_at(slot);
  if (before != 0 && !replaces) return true;
  uint64_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  const uint64_t needed = round_up(sizeof size + size, sizeof size);
  const uint64_t capacity = mapping_.span().size - data_start_;
  uint64_t used = header_.used_bytes;
  do {
    if (needed > capacity - used) {
      header_.is_full = true;
      // One outsize sample says nothing of the rest.
      if (used >= capacity / 2) header_.is_closed = true;
      return false;
    }
  } while (!header_.used_bytes.compare_exchange_weak(used, used + needed));

  if (!write(data_start_ + used, size, pieces)) {
    header_.is_full = header_.is_closed = true;
    return false;
  }
  const bool is_set = slot_at(slot).compare_exchange_strong(before, data_start_ + used);
  header_.entry_count += is_set && before == 0;
  return true;
}

// Through the file and not the mapping, so that new pages need no fault and no zeros.
bool SampleStore::write(uint64_t offset, uint64_t size,
                        const std::vector<std::string_view>& pieces) {
  try {
    require_room_to_spare(size);
  } catch (const Shortage&) {
    return false;
  }
  if (!file_.write(offset, {reinterpret_cast<const char*>(&size), sizeof size})) return false;
  offset += sizeof size;
  for (const std::string_view piece : pieces) {
    if (!piece.empty() && !file_.write(offset, piece)) return false;
    offset += piece.size();
  }
  return true;
}

}  // namespace shmloader
