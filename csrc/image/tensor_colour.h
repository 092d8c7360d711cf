// The colour arithmetic of torchvision's v2 steps on uint8 tensors, in the manner of colour.h.
// Each float operation stands for one pass of torch's over the image, and rounds as that does.
#pragma once

#include "image/colour.h"

namespace shmloader::image::tensor_colour {

using colour::Pixel;

// torch's `sum.add_(value, alpha=weight)`, which rounds once or twice, depending on its build.
template <bool kFma>
SHMLOADER_INLINE float add_weighted(float sum, float value, float weight) {
  return kFma ? __builtin_fmaf(value, weight, sum) : sum + value * weight;
}

// Rounds down a value that is not negative.
SHMLOADER_INLINE float whole(float value) {
  return static_cast<float>(static_cast<int32_t>(value));
}

template <bool kFma>
SHMLOADER_INLINE float grey_of(Pixel pixel) {
  const float red = static_cast<float>(pixel.red) * 0.2989f;
  const float yellow = add_weighted<kFma>(red, static_cast<float>(pixel.green), 0.587f);
  return whole(add_weighted<kFma>(yellow, static_cast<float>(pixel.blue), 0.114f));
}

template <bool kFma>
SHMLOADER_INLINE int32_t blend(int32_t value, float level, float factor) {
  const float sum = add_weighted<kFma>(static_cast<float>(value) * factor, level, 1.0f - factor);
  const float positive = sum > 0.0f ? sum : 0.0f;  // NaN gives zero.
  return static_cast<int32_t>(positive < 255.0f ? positive : 255.0f);
}

// Scales each value's distance from its pixel's grey, or else from `level`.
template <bool kFma, bool kFromGrey>
SHMLOADER_INLINE void blend_pixels(uint8_t* pixels, int64_t count, float level, float factor) {
  for (int64_t i = 0; i < count; ++i) {
    const Pixel pixel = colour::load(pixels + 4 * i);
    const float from = kFromGrey ? grey_of<kFma>(pixel) : level;
    colour::store(pixels + 4 * i, blend<kFma>(pixel.red, from, factor),
                  blend<kFma>(pixel.green, from, factor), blend<kFma>(pixel.blue, from, factor));
  }
}

SHMLOADER_INLINE void contrast(uint8_t* pixels, int64_t count, float mean, float factor, bool fma) {
  if (fma) return blend_pixels<true, false>(pixels, count, mean, factor);
  blend_pixels<false, false>(pixels, count, mean, factor);
}

SHMLOADER_INLINE void saturate(uint8_t* pixels, int64_t count, float factor, bool fma) {
  if (fma) return blend_pixels<true, true>(pixels, count, 0, factor);
  blend_pixels<false, true>(pixels, count, 0, factor);
}

SHMLOADER_INLINE float to_unit(int32_t value) {
  return static_cast<float>(value) * static_cast<float>(1.0 / 255);
}

SHMLOADER_INLINE int32_t from_unit(float value) { return static_cast<int32_t>(value * 255.999f); }

// In turns, from 0 to 1. `range` is that of the channels, or 1 for a grey.
SHMLOADER_INLINE float hue_of(Pixel pixel, int32_t top, float range) {
  const bool is_red = pixel.red == top, is_green = pixel.green == top;
  const int32_t primary = is_red ? 0 : is_green ? 2 : 4;
  const int32_t previous = is_red ? pixel.blue : is_green ? pixel.red : pixel.green;
  const int32_t next = pixel.red + pixel.green + pixel.blue - top - previous;
  const float forward = (to_unit(top) - to_unit(previous)) / range;
  const float back = (to_unit(top) - to_unit(next)) / range;
  const float sixths = (forward + static_cast<float>(primary)) - back;
  const float turns = sixths * static_cast<float>(1.0 / 6) + 1.0f;
  return turns - whole(turns);
}

// The levels that a channel passes through in a turn, for one saturation and value.
struct Levels {
  int32_t high, falling, low, rising;

  // `sixth` counts from the channel's own primary colour, and is below 12.
  SHMLOADER_INLINE int32_t at(int32_t sixth) const {
    // Masks, because compilers turn a chain of choices into branches.
    const int32_t wrapped = sixth - ((5 - sixth) >> 31 & 6);
    const auto after = [=](int32_t last, int32_t change) {
      return (last - wrapped) >> 31 & change;
    };
    return high + after(0, falling - high) + after(1, low - falling) + after(3, rising - low) +
           after(4, high - rising);
  }
};

// By way of float HSV. `shift` is in turns, from -0.5 to 0.5.
SHMLOADER_INLINE void shift_hue(uint8_t* pixels, int64_t count, float shift) {
  for (int64_t i = 0; i < count; ++i) {
    const Pixel pixel = colour::load(pixels + 4 * i);
    const int32_t top = colour::most(pixel.red, colour::most(pixel.green, pixel.blue));
    const int32_t bottom = colour::least(pixel.red, colour::least(pixel.green, pixel.blue));
    const float value = to_unit(top), range = value - to_unit(bottom);
    const float saturation = range / to_unit(colour::most(top, 1));
    const float shifted = hue_of(pixel, top, range > 0.0f ? range : 1.0f) + shift;
    // Just below zero, this rounds to a whole turn.
    const float hue = shifted + static_cast<float>((shifted < 0.0f) - (shifted >= 1.0f));
    const int32_t sixth = static_cast<int32_t>(hue * 6.0f);
    const float part = saturation * (hue * 6.0f - static_cast<float>(sixth));
    const float paleness = 1.0f - saturation;
    const Levels levels{from_unit(value), from_unit((1.0f - part) * value),
                        from_unit(paleness * value), from_unit((part + paleness) * value)};
    colour::store(pixels + 4 * i, levels.at(sixth), levels.at(sixth + 4), levels.at(sixth + 2));
  }
}

}  // namespace shmloader::image::tensor_colour
