// The warps for x86 processors with AVX2. A vector holds the four bytes of one pixel.
#include "image/warp.h"

#ifdef __x86_64__
#include <immintrin.h>

#define WARP_TARGET __attribute__((target("avx2")))
#include "image/warp_loops.h"

namespace shmloader::image {
namespace {

struct Vectors {
  static constexpr int kCount = 4;
  using Ints = int32_t __attribute__((vector_size(16)));
  using Reals = double __attribute__((vector_size(32)));

  WARP_INLINE static Ints load(const uint8_t* at) {
    int32_t word;
    std::memcpy(&word, at, 4);
    return reinterpret_cast<Ints>(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(word)));
  }
  WARP_INLINE static Reals real(Ints values) {
    return _mm256_cvtepi32_pd(reinterpret_cast<__m128i>(values));
  }
  WARP_INLINE static Reals real(Reals values) { return values; }
  WARP_INLINE static Reals scale_add(Reals a, double b, Reals c) { return a * b + c; }
  WARP_INLINE static void store(uint8_t* at, Reals values) {
    const __m128i ints = _mm256_cvttpd_epi32(values), shorts = _mm_packs_epi32(ints, ints);
    const int32_t word = _mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts));
    std::memcpy(at, &word, 4);
  }
};

}  // namespace

const WarpKernels* avx2_warp_kernels() {
  static constexpr WarpKernels kKernels = {"avx2", warp_image<Vectors>, smooth_image};
  return __builtin_cpu_supports("avx2") ? &kKernels : nullptr;
}

}  // namespace shmloader::image

#else

const shmloader::image::WarpKernels* shmloader::image::avx2_warp_kernels() { return nullptr; }

#endif
