#include "memory/checksum.h"

#include <algorithm>
#include <cstring>

namespace shmloader {
namespace {

using Four = uint64_t __attribute__((vector_size(Checksum::kRowBytes)));

// The even words of a row go to the first four streams, and the odd words to the others.
[[gnu::always_inline]] inline void sum_rows(Checksum::Sums& sums, const char* data, size_t rows) {
  Four held[4][2];
  std::memcpy(held, sums, sizeof held);
  for (size_t row = 0; row < rows; ++row) {
    Four words;
    std::memcpy(&words, data + row * sizeof words, sizeof words);
    held[3][0] += held[2][0] += held[1][0] += held[0][0] += words & UINT32_MAX;
    held[3][1] += held[2][1] += held[1][1] += held[0][1] += words >> 32;
  }
  std::memcpy(sums, held, sizeof held);
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void sum_rows_avx2(Checksum::Sums& sums, const char* data, size_t rows) {
  sum_rows(sums, data, rows);
}
#endif

void add_rows(Checksum::Sums& sums, const char* data, size_t rows) {
#ifdef __x86_64__
  static const bool has_avx2 = __builtin_cpu_supports("avx2");
  if (has_avx2) return sum_rows_avx2(sums, data, rows);
#endif
  sum_rows(sums, data, rows);
}

}  // namespace

void Checksum::add(std::string_view piece) {
  size_ += piece.size();
  if (!unfinished_row_.empty()) {
    const size_t taken = std::min(piece.size(), kRowBytes - unfinished_row_.size());
    unfinished_row_.append(piece.substr(0, taken));
    piece.remove_prefix(taken);
    if (unfinished_row_.size() < kRowBytes) return;
    add_rows(sums_, unfinished_row_.data(), 1);
  }
  const size_t rows = piece.size() / kRowBytes;
  add_rows(sums_, piece.data(), rows);
  unfinished_row_ = piece.substr(rows * kRowBytes);
}

uint64_t Checksum::finish() {
  unfinished_row_.resize(kRowBytes);
  add_rows(sums_, unfinished_row_.data(), 1);
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;  // So that each step can be undone.
  uint64_t result = size_;
  for (const auto& order : sums_) {
    for (const uint64_t sum : order) {
      result = (result ^ sum) * kOdd;
      result ^= result >> 32;
    }
  }
  return result;
}

}  // namespace shmloader
