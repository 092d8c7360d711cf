#include "wire/parcel.h"

#include "memory/copy.h"
#include "memory/fork_lock.h"

namespace shmloader {
namespace {

// Larger parcels go through the ring, so that a worker does not wait for room in its channel.
constexpr uint64_t kMostMessageBytes = 2048;

struct ParcelHeader {
  uint64_t block_count, leaf_count;
};

// Followed by `rank` sizes and `rank` strides.
struct LeafRecord {
  Leaf::Kind kind;
  int64_t dtype, item_size;
  Placement placement;
  uint64_t rank;
};

template <class T>
void put(char*& cursor, const T* values, size_t count = 1) {
  if (count != 0) std::memcpy(cursor, values, count * sizeof(T));
  cursor += count * sizeof(T);
}

template <class T>
void get(const char*& cursor, T* values, size_t count = 1) {
  if (count != 0) std::memcpy(values, cursor, count * sizeof(T));
  cursor += count * sizeof(T);
}

}  // namespace

Packer::Packer(const std::vector<Leaf>& leaves, RingWriter* ring)
    : leaves_(leaves), ring_(ring), layout_(leaves), held_(layout_.blocks.size()) {
  for (size_t b = 0; ring && b < held_.size(); ++b) {
    const Block& block = layout_.blocks[b];
    if (block.size < small_leaf_limit() || block.compacted || block.padding) continue;
    LeaseRef lease = ring->find(block.source);
    // A view of much less than its allocation is copied, so that keeping it costs the view.
    if (lease && lease->size() <= round_up(block.size + block.size / 16, page_size())) {
      held_[b] = std::move(lease);
    }
  }
}

bool Packer::holds(size_t leaf) const { return bool(held_[layout_.placements[leaf].block]); }

LeaseRef Packer::allocate(uint64_t size) {
  if (ring_ == nullptr) return {};
  LeaseRef lease = ring_->allocate(size);
  overflowed_ |= !lease;
  return lease;
}

std::string Packer::pack() {
  ForkLock lock;  // A fork by another thread would detach the spans that we are filling.
  std::string message(reserve(), '\0');
  write(message.data());
  return message;
}

uint64_t Packer::reserve() {
  const std::vector<Block>& blocks = layout_.blocks;
  uint64_t parcel_size = sizeof(ParcelHeader) + blocks.size() * sizeof(BlockRecord);
  for (const Leaf& leaf : leaves_) {
    parcel_size += sizeof(LeafRecord) + 2 * leaf.sizes.size() * sizeof(int64_t);
  }
  spans_.resize(blocks.size());
  records_.resize(blocks.size());
  targets_.resize(blocks.size());
  for (size_t b = 0; b < blocks.size(); ++b) {
    records_[b].size = blocks[b].size;
    if (held_[b] && ring_->can_publish(held_[b])) {
      spans_[b] = std::move(held_[b]);
    } else if (blocks[b].size >= small_leaf_limit() && (spans_[b] = allocate(blocks[b].size))) {
      targets_[b] = spans_[b]->data();
    } else {
      records_[b].offset = round_up(parcel_size, kAlignment);
      parcel_size = records_[b].offset + blocks[b].size;
    }
  }
  if (parcel_size > kMostMessageBytes) parcel_ = allocate(parcel_size);
  return sizeof(Span) + (parcel_ ? 0 : parcel_size);
}

void Packer::write(char* message) {
  const std::vector<Block>& blocks = layout_.blocks;
  char* const start = parcel_ ? parcel_->data() : message + sizeof(Span);
  for (size_t b = 0; b < blocks.size(); ++b) {
    if (!spans_[b]) targets_[b] = start + records_[b].offset;
  }
  layout_.write(targets_);

  // Nothing fails from here on. Until here, unwinding returns the spans.
  for (size_t b = 0; b < blocks.size(); ++b) {
    if (spans_[b]) records_[b].span = ring_->publish(std::move(spans_[b]));
  }
  char* cursor = start;
  const ParcelHeader header{blocks.size(), leaves_.size()};
  put(cursor, &header);
  put(cursor, records_.data(), records_.size());
  for (size_t i = 0; i < leaves_.size(); ++i) {
    const Leaf& leaf = leaves_[i];
    const LeafRecord record{leaf.kind, leaf.dtype, leaf.item_size, layout_.placements[i],
                            leaf.sizes.size()};
    const Block& block = blocks[record.placement.block];
    put(cursor, &record);
    put(cursor, leaf.sizes.data(), record.rank);
    put(cursor, (block.compacted ? block.strides : leaf.strides).data(), record.rank);
  }
  const Span span = parcel_ ? ring_->publish(std::move(parcel_)) : Span{};
  put(message, &span);
}

Unpacked::Unpacked(std::string_view message, RingReader* ring, uint64_t attachment) {
  const char* start = message.data();
  Span parcel_span;
  get(start, &parcel_span);
  if (parcel_span.size != 0) {
    parcel_ = ring->accept(parcel_span, attachment);
    start = parcel_->data();
  }
  const char* cursor = start;
  ParcelHeader header;
  get(cursor, &header);
  std::vector<BlockRecord> records(header.block_count);
  get(cursor, records.data(), records.size());

  // Accept every span before reporting a failure, so that all of them go back to the writer.
  storages.resize(records.size());
  uint64_t ring_bytes = parcel_span.size;
  std::exception_ptr failure;
  for (size_t b = 0; b < records.size(); ++b) {
    storages[b].size = records[b].size;
    payload_bytes += records[b].size;
    ring_bytes += records[b].span.size;
    try {
      if (records[b].span.size != 0) storages[b].lease = ring->accept(records[b].span, attachment);
    } catch (const Shortage&) {
      failure = std::current_exception();
    }
  }
  if (ring) ring->note_batch(ring_bytes);
  if (failure) std::rethrow_exception(failure);

  leaves.resize(header.leaf_count);
  placements.reserve(header.leaf_count);
  for (Leaf& leaf : leaves) {
    LeafRecord record;
    get(cursor, &record);
    leaf = {record.kind, record.dtype,      record.item_size,
            nullptr,     Dims(record.rank), Dims(record.rank)};
    get(cursor, leaf.sizes.data(), record.rank);
    get(cursor, leaf.strides.data(), record.rank);
    placements.push_back(record.placement);

    Storage& storage = storages[record.placement.block];
    const char* data =
        storage.lease ? storage.lease->data() : start + records[record.placement.block].offset;
    const bool stays = leaf.kind == Leaf::kBytes || (storage.lease && ring && ring->lends_spans());
    if (storage.leaf_count++ == 0 && !stays) {
      LeaseRef copy = lease_from_heap(storage.size);
      copy_bytes(copy->data(), data, storage.size, storage.size);
      data = copy->data();
      storage.lease = std::move(copy);
    }
    leaf.data = const_cast<char*>(data) + record.placement.offset;
  }
}

}  // namespace shmloader
