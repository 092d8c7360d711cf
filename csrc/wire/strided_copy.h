// Copies the elements of a strided leaf into memory without gaps.
#pragma once

#include "wire/layout.h"

namespace shmloader {

class StridedCopy {
 public:
  // `strides` are the gapless ones at `to`. `total_size` is as for copy_bytes.
  StridedCopy(const Leaf& leaf, const Dims& strides, char* to, uint64_t total_size);

  // Does one of `parts` shares of the work, which follow each other through the source.
  void run(int64_t part, int64_t parts) const;
  // Does all of it for another leaf of the same shape and strides.
  void repeat(char* to, const char* from) const;

 private:
  void run_slices(char* to, const char* from, int64_t count) const;
  template <size_t kRun>
  char* walk(char* to, const char* from, size_t dimension, int64_t count) const;

  const char* from_;
  char* to_;
  uint64_t total_size_;
  // Runs of run_ adjacent bytes lie steps_[d] apart, counts_[d] times. The innermost is first.
  int64_t run_;
  Dims counts_, steps_;
};

}  // namespace shmloader
