// The loops of warp.h, compiled once for each instruction set. The including file defines
// WARP_TARGET, as the attribute that enables its instructions, and a class like `Scalars`.
// Every double is rounded where Pillow rounds it, so no sum here may be reordered.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "image/warp.h"
#include "image/weights.h"

#define WARP_INLINE WARP_TARGET __attribute__((always_inline)) inline

namespace shmloader::image {
namespace {

// Arithmetic on kCount channels of one pixel.
struct Scalars {
  static constexpr int kCount = 1;
  using Ints = int32_t;
  using Reals = double;

  WARP_INLINE static Ints load(const uint8_t* at) { return *at; }
  WARP_INLINE static Reals real(Ints values) { return values; }
  WARP_INLINE static Reals real(Reals values) { return values; }
  WARP_INLINE static Reals scale_add(Reals a, double b, Reals c) { return multiply_add(a, b, c); }
  // Truncates, and clips to a byte.
  WARP_INLINE static void store(uint8_t* at, Reals values) {
    *at = static_cast<uint8_t>(std::clamp(static_cast<int32_t>(values), 0, 255));
  }
};

// How many taps lie before the pixel that a point's fraction is measured from.
constexpr int taps_before(int taps) { return taps == 4 ? 1 : 0; }

// The value at fraction `t`, from one, two or four neighbours, which are Ints or Reals.
template <class Lanes, int kTaps, class Values>
WARP_INLINE auto interpolate(const Values (&v)[kTaps], double t) {
  if constexpr (kTaps == 1) {
    return v[0];
  } else if constexpr (kTaps == 2) {
    return Lanes::scale_add(Lanes::real(v[1] - v[0]), t, Lanes::real(v[0]));
  } else {
    const Values drop = v[0] - v[1];
    const auto cubic = Lanes::real(v[3] - (drop + v[2]));
    const auto square = Lanes::scale_add(cubic, t, Lanes::real(drop + drop + v[2] - v[3]));
    const auto linear = Lanes::scale_add(square, t, Lanes::real(v[2] - v[0]));
    return Lanes::scale_add(linear, t, Lanes::real(v[1]));
  }
}

// Where a run of the result's pixels lies in the source.
struct Points {
  static constexpr int kMost = 256;
  static constexpr int32_t kOutside = -2;  // As a column.
  int32_t column[kMost], row[kMost];
  double across[kMost], down[kMost];  // The fractions.
};

WARP_INLINE void locate(PackedImage source, std::array<double, 6> m, int32_t left, int32_t top,
                        int count, Points& points) {
  const double width = source.width, height = source.height;
  const double x_of_row = m[1] * (top + 0.5), y_of_row = m[4] * (top + 0.5);
  for (int i = 0; i < count; ++i) {
    const double centre = (left + i) + 0.5;
    const double x = multiply_add(m[0], centre, x_of_row) + m[2];
    const double y = multiply_add(m[3], centre, y_of_row) + m[5];
    const bool is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height);
    const double column = std::floor(x - 0.5), row = std::floor(y - 0.5);
    points.column[i] = static_cast<int32_t>(is_inside ? column : Points::kOutside);
    points.row[i] = static_cast<int32_t>(is_inside ? row : 0.0);
    points.across[i] = (x - 0.5) - column;
    points.down[i] = (y - 0.5) - row;
  }
}

// Writes one pixel from its taps, the first of which is at `corner`.
template <class Lanes, int kStep, int kAcross, int kDown>
WARP_INLINE void sample(const uint8_t* corner, int64_t stride, double across, double down,
                        uint8_t* out) {
  for (int channel = 0; channel < std::min(kStep, 3); channel += Lanes::kCount) {
    typename Lanes::Ints taps[kAcross];
    decltype(interpolate<Lanes>(taps, across)) rows[kDown];
    for (int j = 0; j < kDown; ++j) {
      const uint8_t* in = corner + j * stride + channel;
      for (int i = 0; i < kAcross; ++i) taps[i] = Lanes::load(in + i * kStep);
      rows[j] = interpolate<Lanes>(taps, across);
    }
    Lanes::store(out + channel, Lanes::real(interpolate<Lanes>(rows, down)));
  }
  if constexpr (kStep == 4 && Lanes::kCount == 1) out[3] = 255;
}

// Copies the taps from (left, top) on. Those beyond an edge repeat the edge.
template <int kStep, int kAcross, int kDown>
WARP_INLINE void gather(PackedImage source, int32_t left, int32_t top, uint8_t* out) {
  for (int j = 0; j < kDown; ++j) {
    const int64_t y = std::clamp(top + j, 0, source.height - 1);
    for (int i = 0; i < kAcross; ++i, out += kStep) {
      const int64_t x = std::clamp(left + i, 0, source.width - 1);
      std::memcpy(out, source.data + (y * source.width + x) * kStep, kStep);
    }
  }
}

template <class Lanes, int kStep, int kAcross, int kDown>
WARP_TARGET void warp_with_taps(const PackedImage source, const Warp warp, uint8_t* out) {
  const int64_t stride = int64_t{source.width} * kStep;
  const int32_t last_left = source.width - kAcross, last_top = source.height - kDown;
  Points points;
  const auto left = [&](int64_t i) { return points.column[i] - taps_before(kAcross); };
  const auto top = [&](int64_t i) { return points.row[i] - taps_before(kDown); };
  const auto is_interior = [&](int i) {
    return left(i) >= 0 && left(i) <= last_left && top(i) >= 0 && top(i) <= last_top;
  };
  for (int32_t y = 0; y < warp.height; ++y) {
    for (int32_t x = 0; x < warp.width; x += Points::kMost) {
      const int count = std::min(Points::kMost, warp.width - x);
      locate(source, warp.matrix, x, y, count, points);
      // Each coordinate only rises or only falls along a row, so the points whose taps are all in
      // the source form one run. The others are taken from its two ends.
      int first = 0, end = count;
      while (first < end && !(is_interior(first) && is_interior(end - 1))) {
        const int i = is_interior(first) ? --end : first++;
        if (points.column[i] == Points::kOutside) {
          std::memcpy(out + i * kStep, warp.fill.data(), kStep);
        } else {
          uint8_t taps[kDown * kAcross * kStep];
          gather<kStep, kAcross, kDown>(source, left(i), top(i), taps);
          sample<Lanes, kStep, kAcross, kDown>(taps, kAcross * kStep, points.across[i],
                                               points.down[i], out + i * kStep);
        }
      }
      for (int64_t i = first; i < end; ++i) {
        const uint8_t* corner = source.data + top(i) * stride + left(i) * kStep;
        sample<Lanes, kStep, kAcross, kDown>(corner, stride, points.across[i], points.down[i],
                                             out + i * kStep);
      }
      out += count * kStep;
    }
  }
}

// Whether one axis only moves by whole pixels. Its fractions are then zero, and one tap is exact.
inline bool is_whole_shift(double own, double other, double shift) {
  return own == 1 && other == 0 && shift == std::floor(shift);
}

template <int kStep>
WARP_TARGET void shift(const PackedImage& source, const Warp& warp, uint8_t* out) {
  const auto whole = [](double value) {
    return static_cast<int64_t>(std::clamp(value, -4e9, 4e9));
  };
  const int64_t right = whole(warp.matrix[2]), down = whole(warp.matrix[5]), width = warp.width;
  const int64_t first = std::clamp<int64_t>(-right, 0, width);
  const int64_t end = std::clamp<int64_t>(source.width - right, first, width);
  const std::array<uint8_t, 4> fill = warp.fill;
  for (int64_t y = 0; y < warp.height; ++y, out += width * kStep) {
    for (int64_t x = 0; x < width; ++x) std::memcpy(out + x * kStep, fill.data(), kStep);
    if (first == end || y + down < 0 || y + down >= source.height) continue;
    const uint8_t* in = source.data + ((y + down) * source.width + first + right) * kStep;
    std::memcpy(out + first * kStep, in, (end - first) * kStep);
  }
}

template <class Lanes, int kStep, int kTaps>
void warp_with_filter(const PackedImage& source, const Warp& warp, uint8_t* out) {
  const auto& m = warp.matrix;
  const bool keeps_columns = is_whole_shift(m[0], m[1], m[2]);
  const bool keeps_rows = is_whole_shift(m[4], m[3], m[5]);
  if (keeps_columns && keeps_rows) return shift<kStep>(source, warp, out);
  if (keeps_columns) return warp_with_taps<Lanes, kStep, 1, kTaps>(source, warp, out);
  if (keeps_rows) return warp_with_taps<Lanes, kStep, kTaps, 1>(source, warp, out);
  warp_with_taps<Lanes, kStep, kTaps, kTaps>(source, warp, out);
}

template <class ColourLanes>
void warp_image(const PackedImage& source, const Warp& warp, uint8_t* out) {
  if (source.step == 1) {
    if (warp.is_bicubic) return warp_with_filter<Scalars, 1, 4>(source, warp, out);
    return warp_with_filter<Scalars, 1, 2>(source, warp, out);
  }
  if (warp.is_bicubic) return warp_with_filter<ColourLanes, 4, 4>(source, warp, out);
  warp_with_filter<ColourLanes, 4, 2>(source, warp, out);
}

// A mean of thirteen parts is at least 1/26 from a tie, so Pillow's floats round as integers do.
WARP_TARGET inline void smooth_image(const PackedImage& source, uint8_t* __restrict out) {
  const int64_t step = source.step, bytes = source.width * step, height = source.height;
  std::memcpy(out, source.data, bytes * height);  // The border stays as it is.
  for (int64_t y = 1; y < height - 1; ++y) {
    const uint8_t *in = source.data + y * bytes, *above = in - bytes, *below = in + bytes;
    for (int64_t i = step; i < bytes - step; ++i) {
      const auto sum = static_cast<uint16_t>(above[i - step] + above[i] + above[i + step] +
                                             in[i - step] + 5 * in[i] + in[i + step] +
                                             below[i - step] + below[i] + below[i + step] + 6);
      out[y * bytes + i] = static_cast<uint8_t>(sum / 13);
    }
  }
}

}  // namespace
}  // namespace shmloader::image
