// Notices accidental damage to stored bytes, at about the speed of a copy.
//
// It is Fletcher's checksum with four running sums, kept for each of eight interleaved streams of
// 32-bit words. Files hold its results, so a change here is a new file format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shmloader {

class Checksum {
 public:
  static constexpr size_t kStreams = 8, kRowBytes = kStreams * sizeof(uint32_t);
  using Sums = uint64_t[4][kStreams];

  // The result does not depend on where the bytes are cut into pieces.
  void add(std::string_view piece);
  uint64_t finish();

 private:
  Sums sums_ = {};
  std::string unfinished_row_;
  uint64_t size_ = 0;
};

}  // namespace shmloader
