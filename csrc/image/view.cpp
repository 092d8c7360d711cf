#include "image/view.h"

#include <cstring>
#include <stdexcept>

#include "image/colour.h"

namespace shmloader::image {
namespace {

template <class Item>
void look_up_run(const uint8_t* in, int64_t count, int64_t step, const Item* table, Item* out,
                 int64_t out_step) {
#pragma GCC unroll 8
  for (int64_t x = 0; x < count; ++x) {
    Item item = table[in[x * step]];
    asm("" : "+r"(item));  // Keeps the loop scalar: building vectors of the items is slower.
    out[x * out_step] = item;
  }
}

template <class Item>
void look_up_items(const View view, const void* items, bool as_planes, Item* out) {
  Item table[3][256];
  std::memcpy(table, items, view.channels * sizeof table[0]);
  const int64_t width = view.width;
  for (int64_t y = 0; y < view.height; ++y) {
    for (int64_t c = 0; c < view.channels; ++c) {
      const uint8_t* in = view.row(y) + c * view.channel_stride;
      if (as_planes || view.channels == 1) {
        look_up_run(in, width, view.step, table[c], out + (c * view.height + y) * width, 1);
      } else {
        look_up_run(in, width, view.step, table[c], out + y * width * 3 + c, 3);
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
