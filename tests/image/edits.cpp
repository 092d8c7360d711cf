// Random edits of random images, in memory that ends where the pixels do. Every instruction set
// must give the portable kernels' bytes, however the source is laid out.
#include <cstring>
#include <functional>
#include <random>

#include "image/canvas.h"
#include "require.h"

namespace {

using namespace shmloader::image;
using Bytes = std::vector<uint8_t>;
using Edit = std::function<void(Canvas&)>;

std::mt19937 generator(0);

int64_t between(int64_t least, int64_t most) {
  return least + static_cast<int64_t>(generator() % static_cast<uint64_t>(most - least + 1));
}

int64_t any_side() { return between(1, between(0, 9) == 0 ? 300 : between(0, 3) == 0 ? 3 : 40); }

Range any_range(int64_t size) {
  const int64_t count = between(0, 1) ? size : between(1, size);
  return {between(0, size - count), count};
}

// Updates the size to that after the edit.
Edit any_edit(int64_t& height, int64_t& width) {
  const float factor = between(0, 9) == 0 ? 1e30f : static_cast<float>(between(0, 300)) / 100;
  const int shift = static_cast<int>(between(-128, 128));
  const bool fma = between(0, 1) == 1;
  switch (between(0, 17)) {
    case 0:
      return &Canvas::flip_left_right;
    case 1:
      return &Canvas::flip_top_bottom;
    case 2:
      return [=](Canvas& canvas) { canvas.scale_brightness(factor); };
    case 3:
      return [=](Canvas& canvas) { canvas.scale_contrast(factor); };
    case 4:
      return [=](Canvas& canvas) { canvas.scale_saturation(factor); };
    case 5:
      return [=](Canvas& canvas) { canvas.shift_hue(shift); };
    case 6: {
      const Box box{any_range(height), any_range(width)};
      height = box.rows.count;
      width = box.columns.count;
      return [=](Canvas& canvas) { canvas.crop(box); };
    }
    case 7: {
      const Padding padding{between(0, width - 1),
                            between(0, height - 1),
                            between(0, width - 1),
                            between(0, height - 1),
                            static_cast<Border>(between(0, 3)),
                            {1, 2, 3, 0}};
      height += padding.top + padding.bottom;
      width += padding.left + padding.right;
      return [=](Canvas& canvas) { canvas.pad(padding); };
    }
    case 8:
      return [=](Canvas& canvas) { canvas.solarize(static_cast<uint8_t>(shift)); };
    case 9: {
      const auto any_channel = [] { return static_cast<int>(between(0, 2)); };
      const int red = any_channel(), green = any_channel(), blue = any_channel();
      return [=](Canvas& canvas) { canvas.pick_channels(red, green, blue); };
    }
    case 10: {
      const float mean = static_cast<float>(between(0, 2550)) / 10;
      return [=](Canvas& canvas) { canvas.scale_tensor_contrast(factor, mean, fma); };
    }
    case 11:
      return [=](Canvas& canvas) { canvas.scale_tensor_saturation(factor, fma); };
    case 12:
      return [=](Canvas& canvas) { canvas.shift_tensor_hue(static_cast<float>(shift) / 256); };
    default: {
      if (between(0, 4) != 0) height = any_side();
      if (between(0, 4) != 0) width = any_side();
      const Resizing resizing{height,
                              width,
                              {any_range(height), any_range(width)},
                              static_cast<Filter>(between(0, 2)),
                              static_cast<Rounding>(between(0, 1)),
                              between(0, 1) == 1};
      height = resizing.kept.rows.count;
      width = resizing.kept.columns.count;
      return [=](Canvas& canvas) { canvas.resize(resizing); };
    }
  }
}

// The same pixels as `planes`, with a step of 1 (planar), 3 or 4.
View laid_out(const View& planes, int64_t step, Bytes& memory) {
  if (planes.channels == 1) step = 1;
  const int64_t height = planes.height, width = planes.width;
  memory = Bytes(height * width * (step == 1 ? planes.channels : step), 99);
  const View view{memory.data(),
                  height,
                  width,
                  planes.channels,
                  width * step,
                  step,
                  step == 1 ? height * width : 1};
  for (int64_t c = 0; c < view.channels; ++c) {
    for (int64_t at = 0; at < height * width; ++at) {
      memory[at * step + c * view.channel_stride] = planes.data[c * height * width + at];
    }
  }
  return view;
}

Bytes render(const View& source, const std::vector<Edit>& edits, const Kernels& kernels,
             const Bytes& items, bool as_planes) {
  Workspace workspace;
  Canvas canvas(source, kernels, workspace);
  for (const Edit& edit : edits) edit(canvas);
  const View& view = canvas.view();
  const int64_t item_size = static_cast<int64_t>(items.size()) / (256 * view.channels);
  Bytes out(view.height * view.width * view.channels * item_size);
  look_up(view, {items.data(), item_size}, as_planes, out.data());
  return out;
}

Bytes noise(int64_t size, bool is_harsh) {
  Bytes bytes(size);
  for (uint8_t& byte : bytes) byte = is_harsh ? 255 * between(0, 1) : between(0, 255);
  return bytes;
}

void kernels_agree() {
  int64_t height = any_side(), width = any_side();
  const int64_t channels = between(0, 2) == 0 ? 1 : 3;
  const Bytes pixels = noise(channels * height * width, between(0, 2) == 0);
  const View planes{pixels.data(), height, width, channels, width, 1, height * width};
  std::vector<Edit> edits(between(0, 4));
  for (Edit& edit : edits) edit = any_edit(height, width);
  const Bytes items = noise(256 * channels << between(0, 3), false);
  const bool as_planes = between(0, 1);

  const Bytes expected = render(planes, edits, *portable_kernels(), items, as_planes);
  for (const Kernels* kernels : available_kernels()) {
    for (const int64_t step : {1, 3, 4}) {
      Bytes memory;
      const View source = laid_out(planes, step, memory);
      const Bytes before = memory;
      REQUIRE(render(source, edits, *kernels, items, as_planes) == expected);
      REQUIRE(memory == before);
    }
  }
}

// No sum overflows, and the weights add up, at the greatest reduction and enlargement.
void white_stays_white(const Kernels& kernels) {
  const Bytes white(kLongestSide, 255), identity = [] {
    Bytes values(256);
    for (int i = 0; i < 256; ++i) values[i] = static_cast<uint8_t>(i);
    return values;
  }();
  const auto resized = [&](int64_t height, int64_t width, int64_t to_height, int64_t to_width) {
    const Resizing resizing{to_height,        to_width,          {{0, to_height}, {0, to_width}},
                            Filter::kBicubic, Rounding::kPillow, false};
    return render({white.data(), height, width, 1, width, 1, 1},
                  {[=](Canvas& canvas) { canvas.resize(resizing); }}, kernels, identity, true);
  };
  REQUIRE(resized(1, 65535, 1, 1) == Bytes{255});
  REQUIRE(resized(65535, 1, 1, 1) == Bytes{255});
  REQUIRE(resized(1, 2, 1, kLongestSide) == white);
  REQUIRE(resized(1, kLongestSide, 1, 1)[0] > 240);  // Each weight has only two bits left.
}

}  // namespace

void warps_agree();  // In warps.cpp.

int main() {
  warps_agree();
  for (int round = 0; round < 3000; ++round) kernels_agree();
  for (const Kernels* kernels : available_kernels()) {
    white_stays_white(*kernels);
    std::printf("image kernels: %s passed\n", kernels->name);
  }
}
