// The inner loops, once for each instruction set. All of them give the same bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "image/weights.h"

namespace shmloader::image {

// A resizing kernel may read and write a row up to the next multiple of this many bytes.
constexpr int64_t kOverrun = 32;

// A colour pixel that a kernel writes has four bytes: red, green, blue, and one that means nothing.
struct Kernels {
  const char* name;

  // Resizes two rows, whose pixels have `step` bytes: 1, 3 or 4. It may read `weights.stride`
  // pixels, and kOverrun bytes more, from the first pixel of each output.
  void (*resize_rows)(const Weights& weights, int64_t step, const uint8_t* const in[2],
                      uint8_t* const out[2]);
  // Writes row `output`, as the weighted sum of the rows from `in[0]` on.
  void (*mix_rows)(const Weights& weights, int64_t output, const uint8_t* const* in, int64_t bytes,
                   uint8_t* out);

  // The rest work in place, on `count` bytes or colour pixels, and have no overrun.
  void (*blend_bytes)(uint8_t* bytes, int64_t count, float level, float factor);
  void (*saturate)(uint8_t* pixels, int64_t count, float factor);
  void (*shift_hue)(uint8_t* pixels, int64_t count, int shift);
  uint32_t (*sum_greys)(const uint8_t* pixels, int64_t count);
  void (*solarize)(uint8_t* bytes, int64_t count, uint8_t threshold);
  void (*pick_channels)(uint8_t* pixels, int64_t count, int red, int green, int blue);
  void (*tensor_contrast)(uint8_t* pixels, int64_t count, float mean, float factor, bool fma);
  void (*tensor_saturate)(uint8_t* pixels, int64_t count, float factor, bool fma);
  void (*tensor_shift_hue)(uint8_t* pixels, int64_t count, float shift);
};

// Null if this processor lacks the instructions.
const Kernels* avx2_kernels();
const Kernels* neon_kernels();
const Kernels* portable_kernels();

// Those that this processor can run, the fastest first.
std::vector<const Kernels*> available_kernels();

}  // namespace shmloader::image
