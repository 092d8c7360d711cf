// The kernels for x86 processors with AVX2 and FMA. A weight has 23 bits and the fast multipliers
// take 16, so each sum is made in two parts, from the weights' low and high halves.
#include "image/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "image/colour.h"
#include "image/tensor_colour.h"

// Only functions with this mark use AVX2, so the extension loads on any x86 processor.
#define AVX2 __attribute__((target("avx2,fma")))

namespace shmloader::image {
namespace {

using Vector = __m256i;

AVX2 SHMLOADER_INLINE __m128i load_16(const void* at) {
  return _mm_loadu_si128(static_cast<const __m128i*>(at));
}

// One row in each half of the vector.
AVX2 SHMLOADER_INLINE Vector load_halves(const uint8_t* upper, const uint8_t* lower) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load_16(upper)), load_16(lower), 1);
}

AVX2 SHMLOADER_INLINE Vector repeat_pair(const int16_t* pair) {
  int32_t both;
  std::memcpy(&both, pair, sizeof both);
  return _mm256_set1_epi32(both);
}

AVX2 SHMLOADER_INLINE Vector add_products(Vector sums, Vector values, Vector weights) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(values, weights));
}

AVX2 SHMLOADER_INLINE Vector join(Vector low, Vector high) {
  return _mm256_add_epi32(low, _mm256_slli_epi32(high, 16));
}

// Picks each channel of pixels `first` and `first + 1`, side by side and as 16-bit numbers.
AVX2 Vector pair_picker(int64_t step, int64_t first) {
  int8_t picks[16];
  std::memset(picks, -1, sizeof picks);
  for (int c = 0; c < 3; ++c) {
    picks[4 * c] = static_cast<int8_t>(first * step + c);
    picks[4 * c + 2] = static_cast<int8_t>((first + 1) * step + c);
  }
  return _mm256_broadcastsi128_si256(load_16(picks));
}

// With a `kPairs` other than zero, the loop over the taps is unrolled.
template <int kPairs>
AVX2 void resize_colour(const Weights& weights, int64_t step, const uint8_t* const in[2],
                        uint8_t* const out[2]) {
  const int64_t pairs = kPairs != 0 ? kPairs : (weights.most_taps + 1) / 2;
  const int64_t outputs = weights.outputs, stride = weights.stride;
  const Vector pickers[2] = {pair_picker(step, 0), pair_picker(step, 2)};
  const int32_t* first = weights.first.data();
  const int16_t *lows = weights.low.data(), *highs = weights.high.data();
  const uint8_t *upper = in[0], *lower = in[1];
  uint8_t *upper_out = out[0], *lower_out = out[1];

  for (int64_t x = 0; x < outputs; x += 4) {
    Vector results[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, lows += stride, highs += stride) {
      Vector low = _mm256_set1_epi32(Weights::kHalf), high = _mm256_setzero_si256();
      int64_t at = first[x + i] * step;
      for (int64_t pair = 0; pair < pairs; pair += 2, at += 4 * step) {
        const Vector pixels = load_halves(upper + at, lower + at);
        for (int64_t k = 0; k < 2 && pair + k < pairs; ++k) {
          const Vector values = _mm256_shuffle_epi8(pixels, pickers[k]);
          low = add_products(low, values, repeat_pair(lows + 2 * (pair + k)));
          high = add_products(high, values, repeat_pair(highs + 2 * (pair + k)));
        }
      }
      results[i] = _mm256_srai_epi32(join(low, high), Weights::kFractionBits);
    }
    const Vector bytes = _mm256_packus_epi16(_mm256_packs_epi32(results[0], results[1]),
                                             _mm256_packs_epi32(results[2], results[3]));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(upper_out + 4 * x), _mm256_castsi256_si128(bytes));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(lower_out + 4 * x),
                     _mm256_extracti128_si256(bytes, 1));
  }
}

AVX2 void resize_grey(const Weights& weights, const uint8_t* const in[2], uint8_t* const out[2]) {
  const int64_t outputs = weights.outputs, stride = weights.stride, taps = weights.most_taps;
  const Vector zero = _mm256_setzero_si256();
  const int32_t* first = weights.first.data();
  const int16_t *lows = weights.low.data(), *highs = weights.high.data();
  const uint8_t *upper = in[0], *lower = in[1];
  uint8_t *upper_out = out[0], *lower_out = out[1];

  for (int64_t x = 0; x < outputs; x += 4) {
    Vector parts[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, lows += stride, highs += stride) {
      Vector low = zero, high = zero;
      for (int64_t tap = 0; tap < taps; tap += 8) {
        const int64_t at = first[x + i] + tap;
        const Vector values = _mm256_unpacklo_epi8(load_halves(upper + at, lower + at), zero);
        low = add_products(low, values, _mm256_broadcastsi128_si256(load_16(lows + tap)));
        high = add_products(high, values, _mm256_broadcastsi128_si256(load_16(highs + tap)));
      }
      parts[i] = join(low, high);
    }
    Vector sums = _mm256_hadd_epi32(_mm256_hadd_epi32(parts[0], parts[1]),
                                    _mm256_hadd_epi32(parts[2], parts[3]));
    sums = _mm256_add_epi32(sums, _mm256_set1_epi32(Weights::kHalf));
    sums = _mm256_srai_epi32(sums, Weights::kFractionBits);
    const Vector bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums, zero), zero);
    const int32_t words[2] = {_mm256_extract_epi32(bytes, 0), _mm256_extract_epi32(bytes, 4)};
    std::memcpy(upper_out + x, &words[0], 4);
    std::memcpy(lower_out + x, &words[1], 4);
  }
}

void resize_rows(const Weights& weights, int64_t step, const uint8_t* const in[2],
                 uint8_t* const out[2]) {
  if (step == 1) return resize_grey(weights, in, out);
  static constexpr decltype(&resize_rows) kByPairs[] = {
      resize_colour<0>, resize_colour<1>, resize_colour<2>, resize_colour<3>,
      resize_colour<4>, resize_colour<5>, resize_colour<6>};
  const int64_t pairs = (weights.most_taps + 1) / 2;
  kByPairs[pairs <= 6 ? pairs : 0](weights, step, in, out);
}

// The sums for 16 bytes of a row. The high halves fit an int8, and their sum an int16.
struct Sums {
  Vector low[2], high;

  // `pairs` has the bytes of two rows in turn.
  AVX2 SHMLOADER_INLINE void add(Vector pairs, Vector low_weights, Vector high_weights) {
    const Vector zero = _mm256_setzero_si256();
    low[0] = add_products(low[0], _mm256_unpacklo_epi8(pairs, zero), low_weights);
    low[1] = add_products(low[1], _mm256_unpackhi_epi8(pairs, zero), low_weights);
    high = _mm256_add_epi16(high, _mm256_maddubs_epi16(pairs, high_weights));
  }

  AVX2 SHMLOADER_INLINE Vector results() const {
    const Vector carry =
        _mm256_packs_epi32(_mm256_srai_epi32(low[0], 16), _mm256_srai_epi32(low[1], 16));
    return _mm256_srai_epi16(_mm256_add_epi16(high, carry), Weights::kFractionBits - 16);
  }
};

template <int kTaps>
AVX2 void mix_taps(const Weights& weights, int64_t output, const uint8_t* const* in, int64_t bytes,
                   uint8_t* __restrict out) {
  const int64_t taps = kTaps != 0 ? kTaps : weights.taps[output];
  const int16_t* lows = &weights.low[output * weights.stride];
  const int16_t* highs = &weights.high[output * weights.stride];
  const Vector zero = _mm256_setzero_si256();

  for (int64_t at = 0; at < bytes; at += 32) {
    Sums left = {{zero, zero}, _mm256_set1_epi16(Weights::kHalf >> 16)}, right = left;
    for (int64_t tap = 0; tap < taps; tap += 2) {
      const Vector upper = _mm256_loadu_si256(reinterpret_cast<const Vector*>(in[tap] + at));
      const Vector lower =
          tap + 1 < taps ? _mm256_loadu_si256(reinterpret_cast<const Vector*>(in[tap + 1] + at))
                         : zero;
      const Vector low = repeat_pair(lows + tap), wide = repeat_pair(highs + tap);
      const Vector high = _mm256_packs_epi16(wide, wide);
      left.add(_mm256_unpacklo_epi8(upper, lower), low, high);
      right.add(_mm256_unpackhi_epi8(upper, lower), low, high);
    }
    _mm256_storeu_si256(reinterpret_cast<Vector*>(out + at),
                        _mm256_packus_epi16(left.results(), right.results()));
  }
}

void mix_rows(const Weights& weights, int64_t output, const uint8_t* const* in, int64_t bytes,
              uint8_t* out) {
  static constexpr decltype(&mix_rows) kByTaps[] = {
      mix_taps<0>, mix_taps<1>, mix_taps<2>, mix_taps<3>, mix_taps<4>, mix_taps<5>, mix_taps<6>};
  const int32_t taps = weights.taps[output];
  kByTaps[taps <= 6 ? taps : 0](weights, output, in, bytes, out);
}

AVX2 void blend_bytes(uint8_t* bytes, int64_t count, float level, float factor) {
  colour::blend_bytes(bytes, count, level, factor);
}
AVX2 void saturate(uint8_t* pixels, int64_t count, float factor) {
  colour::saturate(pixels, count, factor);
}
AVX2 void shift_hue(uint8_t* pixels, int64_t count, int shift) {
  colour::shift_hue(pixels, count, shift);
}
AVX2 uint32_t sum_greys(const uint8_t* pixels, int64_t count) {
  return colour::sum_greys(pixels, count);
}
AVX2 void solarize(uint8_t* bytes, int64_t count, uint8_t threshold) {
  colour::solarize(bytes, count, threshold);
}
AVX2 void pick_channels(uint8_t* pixels, int64_t count, int red, int green, int blue) {
  colour::pick_channels(pixels, count, red, green, blue);
}
AVX2 void tensor_contrast(uint8_t* pixels, int64_t count, float mean, float factor, bool fma) {
  tensor_colour::contrast(pixels, count, mean, factor, fma);
}
AVX2 void tensor_saturate(uint8_t* pixels, int64_t count, float factor, bool fma) {
  tensor_colour::saturate(pixels, count, factor, fma);
}
AVX2 void tensor_shift_hue(uint8_t* pixels, int64_t count, float shift) {
  tensor_colour::shift_hue(pixels, count, shift);
}

}  // namespace

const Kernels* avx2_kernels() {
  static constexpr Kernels kKernels = {
      "avx2",    resize_rows, mix_rows,      blend_bytes,     saturate,        shift_hue,
      sum_greys, solarize,    pick_channels, tensor_contrast, tensor_saturate, tensor_shift_hue};
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kKernels : nullptr;
}

}  // namespace shmloader::image

#else

const shmloader::image::Kernels* shmloader::image::avx2_kernels() { return nullptr; }

#endif
