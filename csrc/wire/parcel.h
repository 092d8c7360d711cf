// The wire format of a message's leaves.
//
// A parcel is an index of blocks and leaves, followed by the blocks that have no span of their
// own. A packed message starts with a Span: where the parcel is in the ring, or zeros if the
// parcel follows in the message itself. Both ends run the same build, so there are no versions.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ipc/ring_reader.h"
#include "ipc/ring_writer.h"
#include "wire/layout.h"

namespace shmloader {

struct BlockRecord {
  Span span;        // Zeros if the block is in the parcel,
  uint64_t offset;  // and then where.
  uint64_t size;
};

class Packer {
 public:
  // Without a ring, everything goes into the message. `leaves` must outlive the packer.
  Packer(const std::vector<Leaf>& leaves, RingWriter* ring);

  // Whether the packer itself keeps this leaf's memory alive. The caller should then drop the leaf
  // before pack(): memory in the ring that nobody else can reach is sent without a copy.
  bool holds(size_t leaf) const;
  std::string pack();
  // Without a ring, pack() can be done in two steps, into memory of the caller's choice.
  uint64_t reserve();
  void write(char* message);
  // Whether the ring had no room for something large.
  bool overflowed() const { return overflowed_; }

 private:
  LeaseRef allocate(uint64_t size);

  const std::vector<Leaf>& leaves_;
  RingWriter* const ring_;
  const Layout layout_;
  std::vector<LeaseRef> held_;   // For each block, the allocation that it fills, if any.
  std::vector<LeaseRef> spans_;  // For each block, unless it goes into the parcel.
  std::vector<BlockRecord> records_;
  std::vector<char*> targets_;  // Where each block is copied to; null if it is sent in place.
  LeaseRef parcel_;             // Unless the parcel goes into the message.
  bool overflowed_ = false;
};

struct Unpacked {
  struct Storage {
    LeaseRef lease;
    uint64_t size = 0;
    size_t leaf_count = 0;
  };

  // `ring` may be null if the message was packed without one. The memory of a bytes leaf may be
  // that of `message`.
  Unpacked(std::string_view message, RingReader* ring, uint64_t attachment);

  std::vector<Storage> storages;
  std::vector<Leaf> leaves;
  std::vector<Placement> placements;
  uint64_t payload_bytes = 0;

 private:
  LeaseRef parcel_;
};

}  // namespace shmloader
