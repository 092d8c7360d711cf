#include "wire/strided_copy.h"

#include <cstring>

#include "memory/copy.h"

namespace shmloader {

StridedCopy::StridedCopy(const Leaf& leaf, const Dims& strides, char* to, uint64_t total_size)
    : from_(leaf.data), to_(to), total_size_(total_size), run_(leaf.item_size) {
  for (const size_t d : inner_to_outer(strides)) {
    if (strides[d] == 0 || leaf.sizes[d] == 1) continue;
    if (counts_.empty() && leaf.strides[d] == run_) {
      run_ *= leaf.sizes[d];
    } else if (!counts_.empty() && leaf.strides[d] == steps_.back() * counts_.back()) {
      counts_.back() *= leaf.sizes[d];
    } else {
      counts_.push_back(leaf.sizes[d]);
      steps_.push_back(leaf.strides[d]);
    }
  }
  if (counts_.empty()) counts_ = steps_ = {1};
}

// kRun is run_, where that is small enough to be worth inlining the copy. Otherwise it is 0.
template <size_t kRun>
char* StridedCopy::walk(char* to, const char* from, size_t dimension, int64_t count) const {
  if (dimension > 1) {
    for (int64_t i = 0; i < count; ++i) {
      to = walk<kRun>(to, from + i * steps_[dimension], dimension - 1, counts_[dimension - 1]);
    }
    return to;
  }
  // Two dimensions at once, because the innermost may be as short as the colours of a pixel.
  const int64_t rows = dimension ? count : 1, row_step = dimension ? steps_[1] : 0;
  const int64_t columns = dimension ? counts_[0] : count, column_step = steps_[0];
  const auto run = kRun ? kRun : static_cast<size_t>(run_);
  for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; ++column, to += run) {
      const char* source = from + row * row_step + column * column_step;
      if constexpr (kRun != 0) {
        std::memcpy(to, source, kRun);
      } else {
        copy_bytes(to, source, run, total_size_);
      }
    }
  }
  return to;
}

void StridedCopy::run(int64_t part, int64_t parts) const {
  const size_t outer = counts_.size() - 1;
  const int64_t first = counts_[outer] * part / parts, end = counts_[outer] * (part + 1) / parts;
  if (first == end) return;
  int64_t slice_bytes = run_;
  for (size_t d = 0; d < outer; ++d) slice_bytes *= counts_[d];
  run_slices(to_ + first * slice_bytes, from_ + first * steps_[outer], end - first);
}

void StridedCopy::repeat(char* to, const char* from) const { run_slices(to, from, counts_.back()); }

void StridedCopy::run_slices(char* to, const char* from, int64_t count) const {
  using Walk = decltype(&StridedCopy::walk<0>);
  static constexpr Walk kWalks[] = {
      &StridedCopy::walk<0>,  &StridedCopy::walk<1>, &StridedCopy::walk<2>, &StridedCopy::walk<3>,
      &StridedCopy::walk<4>,  &StridedCopy::walk<5>, &StridedCopy::walk<6>, &StridedCopy::walk<7>,
      &StridedCopy::walk<8>,  &StridedCopy::walk<0>, &StridedCopy::walk<0>, &StridedCopy::walk<0>,
      &StridedCopy::walk<12>, &StridedCopy::walk<0>, &StridedCopy::walk<0>, &StridedCopy::walk<0>,
      &StridedCopy::walk<16>,
  };
  (this->*kWalks[run_ <= 16 ? run_ : 0])(to, from, counts_.size() - 1, count);
}

}  // namespace shmloader
