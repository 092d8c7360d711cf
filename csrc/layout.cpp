#include "layout.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "copy.h"

namespace shmloader {
namespace {

constexpr uint64_t kMostGapBytes = 1 << 20;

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

// The dimensions, the smallest stride first.
std::vector<size_t> inner_to_outer(const Dims& strides) {
  std::vector<size_t> order(strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return strides[a] < strides[b]; });
  return order;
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

// Visits a leaf's elements in the order of the gapless `target` strides, as rows of `count` runs
// of `run` adjacent bytes, `step` bytes apart.
template <class Visit>
void for_each_row(const Leaf& leaf, const Dims& target, Visit visit) {
  int64_t run = leaf.item_size;
  Dims counts, steps;
  for (const size_t d : inner_to_outer(target)) {
    if (target[d] == 0 || leaf.sizes[d] == 1) continue;
    if (counts.empty() && leaf.strides[d] == run) {
      run *= leaf.sizes[d];
    } else {
      counts.push_back(leaf.sizes[d]);
      steps.push_back(leaf.strides[d]);
    }
  }
  if (counts.empty()) return visit(leaf.data, run, 1, 0);
  Dims position(counts.size(), 0);
  for (int64_t offset = 0;;) {
    visit(leaf.data + offset, run, counts[0], steps[0]);
    size_t d = 1;
    for (; d < counts.size() && ++position[d] == counts[d]; ++d) {
      offset -= (counts[d] - 1) * steps[d];
      position[d] = 0;
    }
    if (d == counts.size()) return;
    offset += steps[d];
  }
}

template <size_t kRun>
void gather(char* to, const char* from, int64_t count, int64_t step) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kRun, from + i * step, kRun);
}

// Whether any byte belongs to two elements. Columns of one table interleave but do not overlap.
bool any_overlap(const std::vector<const Leaf*>& leaves) {
  std::vector<std::pair<const char*, const char*>> runs;
  for (const Leaf* leaf : leaves) {
    for_each_row(*leaf, compact_strides(*leaf),
                 [&](const char* row, int64_t run, int64_t count, int64_t step) {
                   for (int64_t i = 0; i < count; ++i) {
                     runs.emplace_back(row + i * step, row + i * step + run);
                   }
                 });
  }
  std::sort(runs.begin(), runs.end());
  const auto overlap = [](const auto& a, const auto& b) { return b.first < a.second; };
  return std::adjacent_find(runs.begin(), runs.end(), overlap) != runs.end();
}

bool is_f_contiguous(const Leaf& leaf) {
  int64_t step = leaf.item_size;
  for (size_t d = 0; d < leaf.sizes.size(); step *= leaf.sizes[d++]) {
    if (leaf.sizes[d] != 1 && leaf.strides[d] != step) return false;
  }
  return true;
}

Block block_of(const Leaf& leaf) {
  const uint64_t bytes = leaf.element_count() * static_cast<uint64_t>(leaf.item_size);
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

Layout::Layout(const std::vector<Leaf>& leaves) : placements(leaves.size()) {
  blocks.reserve(leaves.size());
  const auto placement = [&](const Leaf* leaf) -> Placement& {
    return placements[static_cast<size_t>(leaf - leaves.data())];
  };
  const auto place_alone = [&](const Leaf* leaf) {
    placement(leaf) = {blocks.size(), 0};
    blocks.push_back(block_of(*leaf));
  };

  std::vector<const Leaf*> tensors;
  for (const Leaf& leaf : leaves) {
    if (leaf.kind == Leaf::kTensor && leaf.element_count() > 0 &&
        misalignment(leaf.data, leaf.item_size) == 0) {
      tensors.push_back(&leaf);
    } else {
      place_alone(&leaf);
    }
  }
  std::sort(tensors.begin(), tensors.end(), [](auto* a, auto* b) {
    return std::pair(a->storage, a->data) < std::pair(b->storage, b->data);
  });

  std::vector<const Leaf*> group;  // Tensors whose ranges of addresses intersect.
  for (size_t next = 0; next < tensors.size();) {
    const char* const start = tensors[next]->data;
    uint64_t extent = 0, content = 0;
    int64_t widest_item = 1;
    group.clear();
    do {
      const Leaf& leaf = *tensors[next++];
      group.push_back(&leaf);
      extent = std::max(extent, static_cast<uint64_t>(leaf.data - start) + reach(leaf));
      content += distinct_bytes(leaf);
      widest_item = std::max(widest_item, leaf.item_size);
    } while (next < tensors.size() && tensors[next]->storage == group[0]->storage &&
             tensors[next]->data < start + extent);

    // The exact test runs only where sharing would carry many gaps. Thin slices of a huge table
    // part even if they overlap, or each batch would carry the table.
    const bool affordable = extent <= 16 * content + kMostGapBytes;
    if (group.size() > 1 &&
        (extent <= content + content / 4 || (affordable && any_overlap(group)))) {
      const uint64_t padding = misalignment(start, widest_item);
      for (const Leaf* leaf : group) {
        placement(leaf) = {blocks.size(), padding + static_cast<uint64_t>(leaf->data - start)};
      }
      blocks.push_back({start, padding + extent, padding});
    } else {
      std::for_each(group.begin(), group.end(), place_alone);
    }
  }
}

void write_block(const Block& block, char* to, uint64_t total_size) {
  if (block.compacted == nullptr) {
    if (block.padding != 0) std::memset(to, 0, block.padding);
    return copy_bytes(to + block.padding, block.source, block.size - block.padding, total_size);
  }
  for_each_row(*block.compacted, block.strides,
               [&](const char* row, int64_t run, int64_t count, int64_t step) {
                 if (run == 1) {
                   gather<1>(to, row, count, step);
                 } else if (run == 4) {
                   gather<4>(to, row, count, step);
                 } else if (run == 8) {
                   gather<8>(to, row, count, step);
                 } else {
                   for (int64_t i = 0; i < count; ++i) {
                     copy_bytes(to + i * run, row + i * step, static_cast<size_t>(run), total_size);
                   }
                 }
                 to += count * run;
               });
}

}  // namespace shmloader
