// How much each source pixel adds to each resized one, along one axis.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace shmloader::image {

enum class Filter { kNearest, kBilinear, kBicubic };
// Pillow keeps 22 bits of a weight's fraction. torch keeps as many as fit an int16.
enum class Rounding { kPillow, kTorch };

// A run of pixels along one axis.
struct Range {
  int64_t first, count;
};

// Compilers for ARM round this once where Pillow has it, and those for x86 twice.
template <class Float>
inline Float multiply_add(Float a, Float b, Float c) {
#ifdef __aarch64__
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

// Zeros follow each output's weights, and the last output, up to a multiple of kGroup. So vector
// code needs no remainder loop.
struct Weights {
  static constexpr int kFractionBits = 22;
  static constexpr int32_t kHalf = 1 << (kFractionBits - 1);
  static constexpr int64_t kGroup = 8;

  // For the pixels in `kept`, of an axis that goes from `old_size` to `new_size`.
  Weights(int64_t old_size, int64_t new_size, Range kept, Filter filter, Rounding rounding);

  int64_t outputs;
  Range read;                  // The source pixels that any output uses.
  int64_t most_taps = 0;       // The greatest of `taps`.
  int64_t stride;              // From one output's weights to the next's.
  std::vector<int32_t> first;  // Each output's first source pixel, counted from `read.first`.
  std::vector<int32_t> taps;   // How many it uses.
  std::vector<int32_t> whole;
  std::vector<int16_t> low, high;  // whole = high * 65536 + low, for 16-bit multipliers.
};

// The source pixel that Pillow's nearest filter picks for each pixel in `kept`.
std::vector<int64_t> nearest_pixels(int64_t old_size, int64_t new_size, Range kept);

inline int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace shmloader::image
