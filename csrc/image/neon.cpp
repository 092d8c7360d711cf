// The kernels for 64-bit ARM processors, all of which have NEON.
#include "image/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#include "image/plain_colour.h"

namespace shmloader::image {
namespace {

int32x4_t low_four(uint16x8_t values) {
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(values)));
}
int32x4_t high_four(uint16x8_t values) { return vreinterpretq_s32_u32(vmovl_high_u16(values)); }

uint8x8_t to_bytes(int32x4_t left, int32x4_t right) {
  return vqshrun_n_s16(vcombine_s16(vshrn_n_s32(left, 16), vshrn_n_s32(right, 16)),
                       Weights::kFractionBits - 16);
}

// Spreads the channels of one of four pixels over 32-bit lanes.
uint8x16_t pixel_picker(int64_t step, int64_t pixel) {
  uint8_t picks[16];
  std::memset(picks, 255, sizeof picks);
  for (int c = 0; c < 3; ++c) picks[4 * c] = static_cast<uint8_t>(pixel * step + c);
  return vld1q_u8(picks);
}

int32x4_t add_four_pixels(int32x4_t sums, const uint8_t* in, const uint8x16_t pickers[4],
                          int32x4_t weights) {
  const uint8x16_t pixels = vld1q_u8(in);
  const auto pick = [&](int i) { return vreinterpretq_s32_u8(vqtbl1q_u8(pixels, pickers[i])); };
  sums = vmlaq_laneq_s32(sums, pick(0), weights, 0);
  sums = vmlaq_laneq_s32(sums, pick(1), weights, 1);
  sums = vmlaq_laneq_s32(sums, pick(2), weights, 2);
  return vmlaq_laneq_s32(sums, pick(3), weights, 3);
}

void resize_colour(const Weights& weights, int64_t step, const uint8_t* const in[2],
                   uint8_t* const out[2]) {
  const uint8x16_t pickers[4] = {pixel_picker(step, 0), pixel_picker(step, 1),
                                 pixel_picker(step, 2), pixel_picker(step, 3)};
  const int64_t outputs = weights.outputs, stride = weights.stride, taps = weights.most_taps;
  const int32_t *first = weights.first.data(), *whole = weights.whole.data();
  for (int64_t x = 0; x < outputs; ++x, whole += stride) {
    int32x4_t upper = vdupq_n_s32(Weights::kHalf), lower = upper;
    for (int64_t tap = 0; tap < taps; tap += 4) {
      const int64_t at = (first[x] + tap) * step;
      const int32x4_t four = vld1q_s32(whole + tap);
      upper = add_four_pixels(upper, in[0] + at, pickers, four);
      lower = add_four_pixels(lower, in[1] + at, pickers, four);
    }
    uint8_t both[8];
    vst1_u8(both, to_bytes(upper, lower));
    std::memcpy(out[0] + 4 * x, both, 4);
    std::memcpy(out[1] + 4 * x, both + 4, 4);
  }
}

void resize_grey(const Weights& weights, const uint8_t* in, uint8_t* out) {
  const int64_t outputs = weights.outputs, stride = weights.stride, taps = weights.most_taps;
  const int32_t *first = weights.first.data(), *whole = weights.whole.data();
  for (int64_t x = 0; x < outputs; ++x, whole += stride) {
    int32x4_t sums = vdupq_n_s32(0);
    for (int64_t tap = 0; tap < taps; tap += 8) {
      const uint16x8_t values = vmovl_u8(vld1_u8(in + first[x] + tap));
      sums = vmlaq_s32(sums, low_four(values), vld1q_s32(whole + tap));
      sums = vmlaq_s32(sums, high_four(values), vld1q_s32(whole + tap + 4));
    }
    const int32_t sum = vaddvq_s32(sums) + Weights::kHalf;
    out[x] = static_cast<uint8_t>(colour::to_byte(sum >> Weights::kFractionBits));
  }
}

void resize_rows(const Weights& weights, int64_t step, const uint8_t* const in[2],
                 uint8_t* const out[2]) {
  if (step != 1) return resize_colour(weights, step, in, out);
  for (int row = 0; row < 2; ++row) resize_grey(weights, in[row], out[row]);
}

void mix_rows(const Weights& weights, int64_t output, const uint8_t* const* in, int64_t bytes,
              uint8_t* out) {
  const int32_t* whole = &weights.whole[output * weights.stride];
  const int32_t taps = weights.taps[output];
  for (int64_t at = 0; at < bytes; at += 16) {
    const int32x4_t half = vdupq_n_s32(Weights::kHalf);
    int32x4_t sums[4] = {half, half, half, half};
    for (int32_t tap = 0; tap < taps; ++tap) {
      const uint8x16_t values = vld1q_u8(in[tap] + at);
      const uint16x8_t left = vmovl_u8(vget_low_u8(values)), right = vmovl_high_u8(values);
      sums[0] = vmlaq_n_s32(sums[0], low_four(left), whole[tap]);
      sums[1] = vmlaq_n_s32(sums[1], high_four(left), whole[tap]);
      sums[2] = vmlaq_n_s32(sums[2], low_four(right), whole[tap]);
      sums[3] = vmlaq_n_s32(sums[3], high_four(right), whole[tap]);
    }
    vst1q_u8(out + at, vcombine_u8(to_bytes(sums[0], sums[1]), to_bytes(sums[2], sums[3])));
  }
}

}  // namespace

const Kernels* neon_kernels() {
  static constexpr Kernels kKernels = with_plain_colour("neon", resize_rows, mix_rows);
  return &kKernels;
}

}  // namespace shmloader::image

#else

const shmloader::image::Kernels* shmloader::image::neon_kernels() { return nullptr; }

#endif
