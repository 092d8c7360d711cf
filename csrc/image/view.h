// 8-bit pixels in memory that something else owns, and ways to copy them out.
#pragma once

#include <cstdint>

namespace shmloader::image {

// A crop or a flip is another view of the same memory.
struct View {
  const uint8_t* data;
  int64_t height, width, channels;  // One channel, or three.
  int64_t row_stride, step, channel_stride;

  const uint8_t* row(int64_t y) const { return data + y * row_stride; }
  // The bytes that a pixel takes in our own images, and in Pillow's.
  int64_t packed_step() const { return channels == 1 ? 1 : 4; }
  // Whether each row is one run of bytes, from left to right.
  bool has_plain_rows() const {
    return channels == 1 ? step == 1 : channel_stride == 1 && (step == 3 || step == 4);
  }
};

// Copies a row, with packed_step() bytes for each pixel.
void pack_row(const View& view, int64_t y, uint8_t* out);

// What each of the 256 values of each channel turns into.
struct Table {
  const void* items;
  int64_t item_size;  // 1, 2, 4 or 8.
};

// Writes every value's item, without gaps: plane after plane, or else pixel after pixel.
void look_up(const View& view, Table table, bool as_planes, void* out);

}  // namespace shmloader::image
