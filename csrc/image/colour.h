// ColorJitter's arithmetic on PIL images. The loops have no branches, so the compiler makes vector
// code of them for the instruction set of whichever function it inlines them in.
#pragma once

#include <cstdint>
#include <cstring>

#include "image/weights.h"

#define SHMLOADER_INLINE __attribute__((always_inline)) inline

namespace shmloader::image::colour {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

struct Pixel {
  int32_t red, green, blue;
};

SHMLOADER_INLINE Pixel load(const uint8_t* at) {
  int32_t word;
  std::memcpy(&word, at, 4);
  return {word & 255, word >> 8 & 255, word >> 16 & 255};
}

SHMLOADER_INLINE void store(uint8_t* at, int32_t red, int32_t green, int32_t blue) {
  const int32_t word = red | green << 8 | blue << 16;
  std::memcpy(at, &word, 4);
}

SHMLOADER_INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
SHMLOADER_INLINE int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }
SHMLOADER_INLINE int32_t to_byte(int32_t value) { return least(most(value, 0), 255); }

// ITU-R 601 luma, with 16 bits of fraction.
SHMLOADER_INLINE int32_t grey_of(Pixel pixel) {
  return (19595 * pixel.red + 38470 * pixel.green + 7471 * pixel.blue + 32768) >> 16;
}

// Scales a value's distance from `level`. The caller keeps `factor` small enough for an int32.
SHMLOADER_INLINE int32_t blend(int32_t value, float level, float factor) {
  const float distance = static_cast<float>(value) - level;
  return to_byte(static_cast<int32_t>(multiply_add(factor, distance, level)));
}

SHMLOADER_INLINE void blend_bytes(uint8_t* bytes, int64_t count, float level, float factor) {
  // By words, a vector's lanes need no widening and narrowing.
  for (int64_t i = 0; i < count / 4; ++i) {
    uint32_t word, blended = 0;
    std::memcpy(&word, bytes + 4 * i, 4);
    for (int shift = 0; shift < 32; shift += 8) {
      blended |= static_cast<uint32_t>(blend(word >> shift & 255, level, factor)) << shift;
    }
    std::memcpy(bytes + 4 * i, &blended, 4);
  }
  for (int64_t i = count / 4 * 4; i < count; ++i) {
    bytes[i] = static_cast<uint8_t>(blend(bytes[i], level, factor));
  }
}

SHMLOADER_INLINE void saturate(uint8_t* pixels, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) {
    const Pixel pixel = load(pixels + 4 * i);
    const float grey = static_cast<float>(grey_of(pixel));
    store(pixels + 4 * i, blend(pixel.red, grey, factor), blend(pixel.green, grey, factor),
          blend(pixel.blue, grey, factor));
  }
}

SHMLOADER_INLINE uint32_t sum_greys(const uint8_t* pixels, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<uint32_t>(grey_of(load(pixels + 4 * i)));
  return sum;
}

SHMLOADER_INLINE float ratio(int32_t a, int32_t b) {
  return static_cast<float>(a) / static_cast<float>(b);
}

// From 0 to 255. Each rounding here shows in the result; a test compares all 2^24 colours.
SHMLOADER_INLINE int32_t hue_of(Pixel pixel, int32_t top, int32_t bottom) {
  // In sixths of a turn: go one from the top channel towards the middle one, and part way back.
  const bool is_red = pixel.red == top, is_green = pixel.green == top;
  const int32_t primary = is_red ? 0 : is_green ? 2 : 4;
  const int32_t previous = is_red ? pixel.blue : is_green ? pixel.red : pixel.green;
  const int32_t side = previous == bottom ? 1 : -1;
  const int32_t middle = pixel.red + pixel.green + pixel.blue - top - bottom;
  const float back = ratio(side * (top - middle), most(top - bottom, 1));
  const float sixths = static_cast<float>(primary + side) - back;
  const float turn = sixths / 6.0f + static_cast<float>(sixths < 0.0f ? 1 : 0);
  return static_cast<int32_t>(turn * 255.0f);
}

// A channel that is at its lowest between 255 and 765 of `angle`, of which a turn has 1530.
SHMLOADER_INLINE int32_t channel_at(int32_t angle, float saturation, float value) {
  const int32_t wrapped = angle >= 1530 ? angle - 1530 : angle;
  const float depth = static_cast<float>(to_byte(least(wrapped, 1020 - wrapped)));
  // Whole numbers below 2^24, so only the division rounds.
  return static_cast<int32_t>((value * (65025.0f - saturation * depth) + 32512.0f) / 65025.0f);
}

// By way of 8-bit HSV, which loses detail even when `shift` is zero.
SHMLOADER_INLINE void shift_hue(uint8_t* pixels, int64_t count, int shift) {
  for (int64_t i = 0; i < count; ++i) {
    const Pixel pixel = load(pixels + 4 * i);
    const int32_t top = most(pixel.red, most(pixel.green, pixel.blue));
    const int32_t bottom = least(pixel.red, least(pixel.green, pixel.blue));
    const int32_t angle = 6 * ((hue_of(pixel, top, bottom) + shift) & 255);
    const float saturation =
        static_cast<float>(static_cast<int32_t>(ratio(255 * (top - bottom), most(top, 1))));
    const float value = static_cast<float>(top);
    store(pixels + 4 * i, channel_at(angle + 1275, saturation, value),
          channel_at(angle + 765, saturation, value), channel_at(angle + 255, saturation, value));
  }
}

// Inverts the values from `threshold` up.
SHMLOADER_INLINE void solarize(uint8_t* bytes, int64_t count, uint8_t threshold) {
  for (int64_t i = 0; i < count; ++i) bytes[i] ^= bytes[i] >= threshold ? 255 : 0;
}

// Each argument is the old channel that the new one is taken from.
SHMLOADER_INLINE void pick_channels(uint8_t* pixels, int64_t count, int red, int green, int blue) {
  for (int64_t i = 0; i < count; ++i) {
    int32_t word;
    std::memcpy(&word, pixels + 4 * i, 4);
    store(pixels + 4 * i, word >> 8 * red & 255, word >> 8 * green & 255, word >> 8 * blue & 255);
  }
}

}  // namespace shmloader::image::colour
