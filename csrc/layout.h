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
  bool is_c_contiguous() const;
};

Dims c_strides(const Dims& sizes, int64_t item_size);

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

// Tensors of one storage that overlap share a block. Every other leaf has its own, without gaps.
struct Layout {
  explicit Layout(const std::vector<Leaf>& leaves);

  std::vector<Block> blocks;
  std::vector<Placement> placements;  // One for each leaf.
};

// `total_size` is that of all the blocks that are written together.
void write_block(const Block& block, char* to, uint64_t total_size);

}  // namespace shmloader
