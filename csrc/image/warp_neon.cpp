// The warps for 64-bit ARM processors. Two vectors of doubles hold the four bytes of one pixel.
#include "image/warp.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define WARP_TARGET
#include "image/warp_loops.h"

namespace shmloader::image {
namespace {

struct Vectors {
  static constexpr int kCount = 4;
  using Ints = int32x4_t;
  struct Reals {
    float64x2_t low, high;
    Reals operator+(Reals other) const { return {low + other.low, high + other.high}; }
    Reals operator-(Reals other) const { return {low - other.low, high - other.high}; }
  };

  WARP_INLINE static Ints load(const uint8_t* at) {
    uint32_t word;
    std::memcpy(&word, at, 4);
    const uint16x8_t shorts = vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(word)));
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(shorts)));
  }
  WARP_INLINE static Reals real(Ints values) {
    const float32x4_t floats = vcvtq_f32_s32(values);  // Exact, as they are below 2^11.
    return {vcvt_f64_f32(vget_low_f32(floats)), vcvt_high_f64_f32(floats)};
  }
  WARP_INLINE static Reals real(Reals values) { return values; }
  WARP_INLINE static Reals scale_add(Reals a, double b, Reals c) {
    return {vfmaq_n_f64(c.low, a.low, b), vfmaq_n_f64(c.high, a.high, b)};
  }
  WARP_INLINE static void store(uint8_t* at, Reals values) {
    const uint16x4_t shorts = vqmovun_s32(
        vcombine_s32(vmovn_s64(vcvtq_s64_f64(values.low)), vmovn_s64(vcvtq_s64_f64(values.high))));
    const uint32_t word =
        vget_lane_u32(vreinterpret_u32_u8(vqmovn_u16(vcombine_u16(shorts, shorts))), 0);
    std::memcpy(at, &word, 4);
  }
};

}  // namespace

const WarpKernels* neon_warp_kernels() {
  static constexpr WarpKernels kKernels = {"neon", warp_image<Vectors>, smooth_image};
  return &kKernels;
}

}  // namespace shmloader::image

#else

const shmloader::image::WarpKernels* shmloader::image::neon_warp_kernels() { return nullptr; }

#endif
