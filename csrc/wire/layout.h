// Decides which bytes of a batch's leaves travel, and how they lie on arrival.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shmloader {

using Dims = std::vector<int64_t>;

// A tensor, an ndarray or a bytes object, as strided memory.
struct Leaf {
  enum Kind : int64_t { kTensor, kArray, kBytes };

  Kind kind = kBytes;
  int64_t dtype = 0;  // torch's or NumPy's own number for it.
  int64_t item_size = 1;
  char* data = nullptr;
  Dims sizes;
  Dims strides;           // In bytes.
  uintptr_t storage = 0;  // Names a tensor's storage object. Two may lie over the same memory.

  uint64_t element_count() const;
  uint64_t byte_count() const { return element_count() * static_cast<uint64_t>(item_size); }
  bool is_c_contiguous() const;
};

Dims c_strides(const Dims& sizes, int64_t item_size);
// Whether the ranges of addresses of any two tensors intersect.
bool any_tensors_interleave(const std::vector<Leaf>& leaves);
// The dimensions, the smallest stride first.
std::vector<size_t> inner_to_outer(const Dims& strides);

// The memory of one storage on arrival.
struct Block {
  const char* source;
  uint64_t size;
  uint64_t padding = 0;  // Zeros before `source`, counted in `size`, that align its leaves.
  const Leaf* compacted = nullptr;  // If set, this leaf's elements without its gaps.
  Dims strides = {};                // Those of `compacted` in the block.
};

struct Placement {
  size_t block;
  uint64_t offset;
};

// Tensors of one storage share a block if they overlap, or if they are the large parts of one
// table. Every other leaf has a block of its own, without gaps.
class Layout {
 public:
  // `leaves` must outlive the layout.
  explicit Layout(const std::vector<Leaf>& leaves);

  // Copies each block to its target, unless that is null.
  void write(const std::vector<char*>& targets) const;

  std::vector<Block> blocks;
  std::vector<Placement> placements;  // One for each leaf.

 private:
  using Group = std::vector<const Leaf*>;  // Sorted by address.

  void place_alone(const Leaf* leaf);
  void place_together(const Group& group);
  void place_interleaved(const Group& group);

  const Leaf* first_leaf_;
  // Blocks that were cut from one stretch of memory, and so are best copied side by side.
  struct Interleaving {
    size_t first_block, end_block;
    uint64_t extent;
  };
  std::vector<Interleaving> interleavings_;
};

}  // namespace shmloader
