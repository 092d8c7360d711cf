#include "image/weights.h"

#include <algorithm>

namespace shmloader::image {
namespace {

double triangle(double distance) { return std::max(0.0, 1.0 - distance); }

// Keys's cubic with a = -1/2.
double cubic(double distance) {
  if (distance < 1.0) {
    return multiply_add(multiply_add(1.5, distance, -2.5) * distance, distance, 1.0);
  }
  if (distance >= 2.0) return 0.0;
  return multiply_add(multiply_add(distance - 5.0, distance, 8.0), distance, -4.0) * -0.5;
}

// A filter laid over the source. It widens with the reduction, and is cut off at the edges.
class Sampler {
 public:
  Sampler(int64_t old_size, int64_t new_size, Filter filter)
      : old_size_(old_size),
        is_cubic_(filter == Filter::kBicubic),
        scale_(static_cast<double>(old_size) / static_cast<double>(new_size)),
        narrowing_(1.0 / std::max(scale_, 1.0)),
        radius_(std::max(scale_, 1.0) * (is_cubic_ ? 2.0 : 1.0)) {}

  int64_t widest() const { return std::min(old_size_, static_cast<int64_t>(2 * radius_) + 2); }

  Range under(int64_t output) const {
    const double middle = middle_of(output);
    const int64_t first = std::max<int64_t>(0, static_cast<int64_t>(middle - radius_ + 0.5));
    return {first, std::min(old_size_, static_cast<int64_t>(middle + radius_ + 0.5)) - first};
  }

  // Fills in a weight for each pixel under(output). They add up to one.
  Range weigh(int64_t output, double* weights) const {
    const Range pixels = under(output);
    const double middle = middle_of(output);
    double total = 0;
    for (int64_t i = 0; i < pixels.count; ++i) {
      const double offset = static_cast<double>(pixels.first + i) - middle + 0.5;
      const double distance = std::abs(offset * narrowing_);
      weights[i] = is_cubic_ ? cubic(distance) : triangle(distance);
      total += weights[i];
    }
    for (int64_t i = 0; i < pixels.count; ++i) weights[i] /= total;
    return pixels;
  }

 private:
  double middle_of(int64_t output) const { return (static_cast<double>(output) + 0.5) * scale_; }

  int64_t old_size_;
  bool is_cubic_;
  double scale_, narrowing_, radius_;
};

// The most fraction bits with which every weight of the axis fits an int16.
int bits_for_int16(const Sampler& sampler, int64_t new_size, double* scratch) {
  double greatest = 0;
  for (int64_t output = 0; output < new_size; ++output) {
    const int64_t count = sampler.weigh(output, scratch).count;
    greatest = std::max(greatest, *std::max_element(scratch, scratch + count));
  }
  int bits = Weights::kFractionBits;
  while (std::ldexp(greatest, bits) + 0.5 >= 32768) --bits;
  return bits;
}

}  // namespace

Weights::Weights(int64_t old_size, int64_t new_size, Range kept, Filter filter, Rounding rounding)
    : outputs(kept.count) {
  const Sampler sampler(old_size, new_size, filter);
  std::vector<double> exact(sampler.widest());
  const int bits = rounding == Rounding::kTorch ? bits_for_int16(sampler, new_size, exact.data())
                                                : kFractionBits;
  const double unit = std::ldexp(1.0, bits);
  const int32_t widening = 1 << (kFractionBits - bits);

  const Range last = sampler.under(kept.first + kept.count - 1);
  read.first = sampler.under(kept.first).first;
  read.count = last.first + last.count - read.first;
  stride = round_up(sampler.widest(), kGroup);
  const int64_t padded = round_up(outputs, kGroup);
  first.resize(padded);
  taps.resize(padded);
  whole.resize(padded * stride);
  low.resize(whole.size());
  high.resize(whole.size());

  for (int64_t output = 0; output < outputs; ++output) {
    const Range pixels = sampler.weigh(kept.first + output, exact.data());
    first[output] = static_cast<int32_t>(pixels.first - read.first);
    taps[output] = static_cast<int32_t>(pixels.count);
    most_taps = std::max(most_taps, pixels.count);
    for (int64_t i = 0; i < pixels.count; ++i) {
      const int64_t at = output * stride + i;
      whole[at] = static_cast<int32_t>(exact[i] * unit + std::copysign(0.5, exact[i])) * widening;
      low[at] = static_cast<int16_t>(whole[at]);
      high[at] = static_cast<int16_t>((whole[at] - low[at]) / 65536);
    }
  }
}

std::vector<int64_t> nearest_pixels(int64_t old_size, int64_t new_size, Range kept) {
  const double scale = static_cast<double>(old_size) / static_cast<double>(new_size);
  std::vector<int64_t> pixels;
  pixels.reserve(kept.count);
  // The position is a running sum, whose rounding decides between two equally near pixels.
  double position = scale * 0.5;
  for (int64_t output = 0; output < kept.first + kept.count; ++output, position += scale) {
    if (output >= kept.first) {
      pixels.push_back(std::min(old_size - 1, static_cast<int64_t>(position)));
    }
  }
  return pixels;
}

}  // namespace shmloader::image
