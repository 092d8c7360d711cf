// Pillow's affine transform and its SMOOTH filter. Every instruction set gives the same bytes.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace shmloader::image {

// Rows without gaps, whose pixels have `step` bytes: one if grey, and four if in colour.
struct PackedImage {
  const uint8_t* data;
  int32_t height, width, step;
};

struct Warp {
  int32_t height, width;         // Of the result.
  std::array<double, 6> matrix;  // Two rows, which map a point of the result into the source.
  bool is_bicubic;               // Or else bilinear.
  std::array<uint8_t, 4> fill;   // For the pixels that map outside the source.
};

// Each writes a packed image with the source's step.
struct WarpKernels {
  const char* name;
  void (*warp)(const PackedImage& source, const Warp& warp, uint8_t* out);
  void (*smooth)(const PackedImage& source, uint8_t* out);
};

// Null if this processor lacks the instructions.
const WarpKernels* avx2_warp_kernels();
const WarpKernels* neon_warp_kernels();

// Those that this processor can run, the fastest first and the portable ones last.
std::vector<const WarpKernels*> available_warp_kernels();

}  // namespace shmloader::image
