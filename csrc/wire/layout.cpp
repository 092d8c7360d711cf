#include "wire/layout.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "memory/copy.h"
#include "wire/overlap.h"
#include "wire/strided_copy.h"

namespace shmloader {
namespace {

constexpr uint64_t kMostGapBytes = 1 << 20;
constexpr size_t kMostPairedLeaves = 1024;  // Testing each pair of more would be slower than stock.
constexpr uint64_t kCachedBytes = 128 << 10;

bool by_address(const Leaf* a, const Leaf* b) {
  return std::pair(a->storage, a->data) < std::pair(b->storage, b->data);
}

// From a tensor's first byte to its last. Its strides are never negative.
uint64_t reach(const Leaf& leaf) {
  int64_t bytes = leaf.item_size;
  for (size_t d = 0; d < leaf.sizes.size(); ++d) bytes += (leaf.sizes[d] - 1) * leaf.strides[d];
  return static_cast<uint64_t>(bytes);
}

// A tensor's size without the repeats of its expanded dimensions.
uint64_t distinct_bytes(const Leaf& leaf) {
  int64_t bytes = leaf.item_size;
  for (size_t d = 0; d < leaf.sizes.size(); ++d) bytes *= leaf.strides[d] == 0 ? 1 : leaf.sizes[d];
  return static_cast<uint64_t>(bytes);
}

// Strides that keep a tensor's order of dimensions and its expansions, but not its gaps.
Dims compact_strides(const Leaf& leaf) {
  Dims strides(leaf.sizes.size(), 0);
  int64_t step = leaf.item_size;
  for (const size_t d : inner_to_outer(leaf.strides)) {
    if (leaf.strides[d] == 0) continue;
    strides[d] = step;
    step *= leaf.sizes[d];
  }
  return strides;
}

// What tensors that are sorted by address span, and what they hold.
struct Footprint {
  explicit Footprint(const std::vector<const Leaf*>& group) {
    for (const Leaf* leaf : group) {
      extent = std::max(extent, static_cast<uint64_t>(leaf->data - group[0]->data) + reach(*leaf));
      content += distinct_bytes(*leaf);
    }
  }
  bool is_dense() const { return extent <= content + content / 4; }

  uint64_t extent = 0, content = 0;
};

// Parts tensors that are sorted by address into sets that have no byte in common. Columns of one
// table interleave, but do not overlap.
std::vector<std::vector<const Leaf*>> overlapping_sets(const std::vector<const Leaf*>& group) {
  if (group.size() > kMostPairedLeaves) return {group};
  std::vector<size_t> parents(group.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto root = [&](size_t i) {
    while (parents[i] != i) i = parents[i] = parents[parents[i]];
    return i;
  };
  for (size_t a = 0; a < group.size(); ++a) {
    const char* const end = group[a]->data + reach(*group[a]);
    for (size_t b = a + 1; b < group.size() && group[b]->data < end; ++b) {
      if (root(a) != root(b) && may_overlap(*group[a], *group[b])) parents[root(b)] = root(a);
    }
  }
  std::vector<std::vector<const Leaf*>> sets(group.size());
  for (size_t i = 0; i < group.size(); ++i) sets[root(i)].push_back(group[i]);
  sets.erase(std::remove_if(sets.begin(), sets.end(), [](auto& set) { return set.empty(); }),
             sets.end());
  return sets;
}

bool is_f_contiguous(const Leaf& leaf) {
  int64_t step = leaf.item_size;
  for (size_t d = 0; d < leaf.sizes.size(); step *= leaf.sizes[d++]) {
    if (leaf.sizes[d] != 1 && leaf.strides[d] != step) return false;
  }
  return true;
}

Block block_of(const Leaf& leaf) {
  const uint64_t bytes = leaf.byte_count();
  if (bytes == 0) return {leaf.data, 0};
  if (leaf.kind == Leaf::kTensor) {
    if (reach(leaf) <= distinct_bytes(leaf)) return {leaf.data, reach(leaf)};
    return {leaf.data, distinct_bytes(leaf), 0, &leaf, compact_strides(leaf)};
  }
  // As when NumPy pickles: Fortran order stays, and all else becomes C order.
  if (leaf.is_c_contiguous() || is_f_contiguous(leaf)) return {leaf.data, bytes};
  return {leaf.data, bytes, 0, &leaf, c_strides(leaf.sizes, leaf.item_size)};
}

uint64_t misalignment(const char* data, int64_t item_size) {
  return reinterpret_cast<uintptr_t>(data) % static_cast<uint64_t>(item_size);
}

}  // namespace

uint64_t Leaf::element_count() const {
  return static_cast<uint64_t>(
      std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>()));
}

bool Leaf::is_c_contiguous() const {
  int64_t step = item_size;
  for (size_t d = sizes.size(); d-- > 0; step *= sizes[d]) {
    if (sizes[d] != 1 && strides[d] != step) return false;
  }
  return true;
}

Dims c_strides(const Dims& sizes, int64_t item_size) {
  Dims strides(sizes.size());
  for (size_t d = sizes.size(); d-- > 0; item_size *= std::max<int64_t>(sizes[d], 1)) {
    strides[d] = item_size;
  }
  return strides;
}

bool any_tensors_interleave(const std::vector<Leaf>& leaves) {
  std::vector<std::pair<const char*, const char*>> ranges;
  ranges.reserve(leaves.size());
  for (const Leaf& leaf : leaves) {
    if (leaf.kind == Leaf::kTensor && leaf.element_count() > 0) {
      ranges.emplace_back(leaf.data, leaf.data + reach(leaf));
    }
  }
  std::sort(ranges.begin(), ranges.end());
  const auto intersect = [](const auto& a, const auto& b) { return b.first < a.second; };
  return std::adjacent_find(ranges.begin(), ranges.end(), intersect) != ranges.end();
}

std::vector<size_t> inner_to_outer(const Dims& strides) {
  std::vector<size_t> order(strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return strides[a] < strides[b]; });
  return order;
}

Layout::Layout(const std::vector<Leaf>& leaves)
    : placements(leaves.size()), first_leaf_(leaves.data()) {
  blocks.reserve(leaves.size());
  Group tensors;
  for (const Leaf& leaf : leaves) {
    if (leaf.kind == Leaf::kTensor && leaf.element_count() > 0 &&
        misalignment(leaf.data, leaf.item_size) == 0) {
      tensors.push_back(&leaf);
    } else {
      place_alone(&leaf);
    }
  }
  std::sort(tensors.begin(), tensors.end(), by_address);

  Group group;  // Tensors whose ranges of addresses intersect.
  for (size_t next = 0; next < tensors.size();) {
    const char* end = tensors[next]->data;
    group.clear();
    do {
      const Leaf* leaf = group.emplace_back(tensors[next++]);
      end = std::max<const char*>(end, leaf->data + reach(*leaf));
    } while (next < tensors.size() && tensors[next]->storage == group[0]->storage &&
             tensors[next]->data < end);
    group.size() == 1 ? place_alone(group[0]) : place_interleaved(group);
  }
}

void Layout::place_alone(const Leaf* leaf) {
  placements[static_cast<size_t>(leaf - first_leaf_)] = {blocks.size(), 0};
  blocks.push_back(block_of(*leaf));
}

void Layout::place_together(const Group& group) {
  const char* const start = group[0]->data;
  int64_t widest_item = 1;
  for (const Leaf* leaf : group) widest_item = std::max(widest_item, leaf->item_size);
  const uint64_t padding = misalignment(start, widest_item);
  for (const Leaf* leaf : group) {
    const auto offset = padding + static_cast<uint64_t>(leaf->data - start);
    placements[static_cast<size_t>(leaf - first_leaf_)] = {blocks.size(), offset};
  }
  blocks.push_back({start, padding + Footprint(group).extent, padding});
}

void Layout::place_interleaved(const Group& group) {
  const uint64_t extent = Footprint(group).extent;
  const std::vector<Group> sets = overlapping_sets(group);
  // Large parts that fill the table travel as they lie. A small part, such as a column of labels,
  // leaves it, so that keeping the part does not keep the table.
  const auto is_large = [&](const Group& set) { return Footprint(set).content >= extent / 4; };
  Group large;
  for (const Group& set : sets) {
    if (is_large(set)) large.insert(large.end(), set.begin(), set.end());
  }
  std::sort(large.begin(), large.end(), by_address);
  const bool large_stay = !large.empty() && Footprint(large).is_dense();
  if (large_stay) place_together(large);

  const size_t first_block = blocks.size();
  for (const Group& set : sets) {
    if (large_stay && is_large(set)) continue;
    // Thin slices of a huge table part even if they overlap, or each batch would carry the table.
    const Footprint footprint(set);
    if (set.size() > 1 && footprint.extent <= 16 * footprint.content + kMostGapBytes) {
      place_together(set);
    } else {
      for (const Leaf* leaf : set) place_alone(leaf);
    }
  }
  if (blocks.size() > first_block + 1)
    interleavings_.push_back({first_block, blocks.size(), extent});
}

void Layout::write(const std::vector<char*>& targets) const {
  uint64_t total_size = 0;
  for (const Block& block : blocks) total_size += block.size;
  std::vector<StridedCopy> copies;
  auto interleaving = interleavings_.begin();
  for (size_t b = 0; b < blocks.size(); ++b) {
    const Block& block = blocks[b];
    if (char* to = targets[b]; to && block.compacted) {
      copies.emplace_back(*block.compacted, block.strides, to, total_size);
    } else if (to) {
      std::memset(to, 0, block.padding);
      copy_bytes(to + block.padding, block.source, block.size - block.padding, total_size);
    }
    // Each part of a table is brought into the cache once, for all of its columns.
    int64_t parts = 1;
    if (interleaving != interleavings_.end() && b >= interleaving->first_block) {
      if (b + 1 < interleaving->end_block) continue;
      parts = std::min<int64_t>((interleaving++)->extent / kCachedBytes, block.size / 64) + 1;
    }
    for (int64_t part = 0; part < parts; ++part) {
      for (const StridedCopy& copy : copies) copy.run(part, parts);
    }
    copies.clear();
  }
}

}  // namespace shmloader
