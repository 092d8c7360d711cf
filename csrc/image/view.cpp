#include "image/view.h"

#include <cstring>
#include <stdexcept>

#include "image/colour.h"

namespace shmloader::image {
namespace {

template <class Item>
void look_up_items(const View& view, const void* items, bool as_planes, Item* __restrict out) {
  Item table[3][256];
  std::memcpy(table, items, view.channels * sizeof table[0]);
  const int64_t width = view.width, step = view.step, plane = view.height * width;
  const int64_t green = view.channel_stride, blue = 2 * view.channel_stride;
  for (int64_t y = 0; y < view.height; ++y) {
    const uint8_t* in = view.row(y);
    if (view.channels == 1) {
      for (int64_t x = 0; x < width; ++x) *out++ = table[0][in[x * step]];
    } else if (as_planes) {
      for (int64_t x = 0; x < width; ++x, ++out) {
        out[0] = table[0][in[x * step]];
        out[plane] = table[1][in[x * step + green]];
        out[2 * plane] = table[2][in[x * step + blue]];
      }
    } else {
      for (int64_t x = 0; x < width; ++x, out += 3) {
        out[0] = table[0][in[x * step]];
        out[1] = table[1][in[x * step + green]];
        out[2] = table[2][in[x * step + blue]];
      }
    }
  }
}

// Inlined with a constant `step`, this becomes vector code.
SHMLOADER_INLINE void pack_colour(const uint8_t* in, int64_t width, int64_t step,
                                  int64_t channel_stride, uint8_t* __restrict out) {
  for (int64_t x = 0; x < width; ++x) {
    const uint8_t* pixel = in + x * step;
    colour::store(out + 4 * x, pixel[0], pixel[channel_stride], pixel[2 * channel_stride]);
  }
}

}  // namespace

void pack_row(const View& view, int64_t y, uint8_t* out) {
  const uint8_t* in = view.row(y);
  const int64_t width = view.width, step = view.step;
  if (view.has_plain_rows() && step == view.packed_step()) {
    std::memcpy(out, in, width * step);
  } else if (view.channels == 1) {
    for (int64_t x = 0; x < width; ++x) out[x] = in[x * step];
  } else if (step == 1) {
    pack_colour(in, width, 1, view.channel_stride, out);
  } else {
    pack_colour(in, width, step, view.channel_stride, out);
  }
}

void look_up(const View& view, Table table, bool as_planes, void* out) {
  switch (table.item_size) {
    case 1:
      return look_up_items(view, table.items, as_planes, static_cast<uint8_t*>(out));
    case 2:
      return look_up_items(view, table.items, as_planes, static_cast<uint16_t*>(out));
    case 4:
      return look_up_items(view, table.items, as_planes, static_cast<uint32_t*>(out));
    case 8:
      return look_up_items(view, table.items, as_planes, static_cast<uint64_t*>(out));
  }
  throw std::invalid_argument("a table's items have 1, 2, 4 or 8 bytes");
}

}  // namespace shmloader::image
