// The kernels in plain C++.
#include <algorithm>

#include "image/colour.h"
#include "image/kernels.h"
#include "image/plain_colour.h"

namespace shmloader::image {
namespace {

uint8_t to_byte(int32_t sum) {
  return static_cast<uint8_t>(colour::to_byte(sum >> Weights::kFractionBits));
}

template <int kChannels>
void resize_row(const Weights& weights, int64_t step, const uint8_t* in, uint8_t* out) {
  for (int64_t x = 0; x < weights.outputs; ++x) {
    const int32_t* weight = &weights.whole[x * weights.stride];
    const uint8_t* pixel = in + weights.first[x] * step;
    int32_t sums[kChannels];
    std::fill_n(sums, kChannels, Weights::kHalf);
    for (int32_t tap = 0; tap < weights.taps[x]; ++tap, pixel += step) {
      for (int c = 0; c < kChannels; ++c) sums[c] += pixel[c] * weight[tap];
    }
    for (int c = 0; c < kChannels; ++c) out[x * (kChannels == 1 ? 1 : 4) + c] = to_byte(sums[c]);
  }
}

void resize_rows(const Weights& weights, int64_t step, const uint8_t* const in[2],
                 uint8_t* const out[2]) {
  const auto resize = step == 1 ? resize_row<1> : resize_row<3>;
  for (int row = 0; row < 2; ++row) resize(weights, step, in[row], out[row]);
}

void mix_rows(const Weights& weights, int64_t output, const uint8_t* const* in, int64_t bytes,
              uint8_t* out) {
  const int32_t* weight = &weights.whole[output * weights.stride];
  const int32_t taps = weights.taps[output];
  for (int64_t at = 0; at < bytes; at += kOverrun) {
    int32_t sums[kOverrun];
    std::fill_n(sums, kOverrun, Weights::kHalf);
    for (int32_t tap = 0; tap < taps; ++tap) {
      for (int i = 0; i < kOverrun; ++i) sums[i] += in[tap][at + i] * weight[tap];
    }
    for (int i = 0; i < kOverrun; ++i) out[at + i] = to_byte(sums[i]);
  }
}

}  // namespace

const Kernels* portable_kernels() {
  static constexpr Kernels kKernels = with_plain_colour("portable", resize_rows, mix_rows);
  return &kKernels;
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
  for (const Kernels* kernels : {avx2_kernels(), neon_kernels(), portable_kernels()}) {
    if (kernels != nullptr) found.push_back(kernels);
  }
  return found;
}

}  // namespace shmloader::image
