#include "image/canvas.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <utility>

namespace shmloader::image {
namespace {

constexpr int64_t kKeptBytes = 2 << 20;
constexpr int64_t kCacheLine = 64;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void require_within(const Box& box, int64_t height, int64_t width) {
  const auto fits = [](Range range, int64_t size) {
    return range.first >= 0 && range.count >= 1 && range.first <= size - range.count;
  };
  require(fits(box.rows, height) && fits(box.columns, width), "a crop must lie within the image");
}

// Which pixel of an axis shows at `position`, which may be up to one reflection outside it.
int64_t pixel_at(int64_t position, int64_t size, Border border) {
  if (position >= 0 && position < size) return position;
  if (border == Border::kEdge) return position < 0 ? 0 : size - 1;
  const int64_t repeat = border == Border::kSymmetric ? 1 : 0;
  return position < 0 ? -position - repeat : 2 * (size - 1) - position + repeat;
}

void copy_pixel(uint8_t* to, const uint8_t* from, int64_t step) {
  if (step == 1) {
    *to = *from;
  } else {
    std::memcpy(to, from, 4);
  }
}

// Beyond 256, every distance from the level already ends at 0 or 255.
float bounded(float factor) {
  require(!std::isnan(factor), "a factor must be a number");
  return std::clamp(factor, -256.0f, 256.0f);
}

}  // namespace

void require_size(int64_t height, int64_t width) {
  require(std::min(height, width) >= 1 && std::max(height, width) <= kLongestSide,
          "an image's sides must have from 1 to 1048576 pixels");
}

uint8_t* Workspace::take(int64_t size) {
  std::swap(buffers_[0], buffers_[1]);
  Buffer& buffer = buffers_[0];
  if (buffer.size < size) {
    buffer = {};
    buffer = {std::unique_ptr<uint8_t[]>(new uint8_t[size + kCacheLine - 1]), size};
  }
  return buffer.bytes.get() + -reinterpret_cast<uintptr_t>(buffer.bytes.get()) % kCacheLine;
}

void Workspace::trim() {
  for (Buffer& buffer : buffers_) {
    if (buffer.size > kKeptBytes) buffer = {};
  }
}

Canvas::Canvas(const View& source, const Kernels& kernels, Workspace& workspace)
    : view_(source), kernels_(kernels), workspace_(workspace) {
  require_size(source.height, source.width);
  require(source.channels == 1 || source.channels == 3, "an image must have 1 or 3 channels");
  // Only plain rows are read up to here.
  end_ = std::max(source.row(0), source.row(source.height - 1));
  if (source.has_plain_rows()) end_ += source.width * source.step;
}

void Canvas::crop(const Box& box) {
  require_within(box, view_.height, view_.width);
  view_.data += box.rows.first * view_.row_stride + box.columns.first * view_.step;
  view_.height = box.rows.count;
  view_.width = box.columns.count;
}

void Canvas::flip_left_right() {
  view_.data += (view_.width - 1) * view_.step;
  view_.step = -view_.step;
}

void Canvas::flip_top_bottom() {
  view_.data = view_.row(view_.height - 1);
  view_.row_stride = -view_.row_stride;
}

uint8_t* Canvas::start_image(int64_t height, int64_t width, int64_t step) {
  require_size(height, width);
  const int64_t row_stride = round_up(width * step, kOverrun);
  uint8_t* data = workspace_.take(height * row_stride);
  view_ = {data, height, width, view_.channels, row_stride, step, 1};
  end_ = data + height * row_stride;
  is_ours_ = true;
  return data;
}

void Canvas::pack() {
  const View old = view_;
  uint8_t* out = start_image(old.height, old.width, old.packed_step());
  for (int64_t y = 0; y < old.height; ++y) pack_row(old, y, out + y * view_.row_stride);
}

void Canvas::pad(const Padding& padding) {
  const View old = view_;
  const Border border = padding.border;
  const auto fits = [&](int64_t before, int64_t after, int64_t size) {
    const int64_t most = border == Border::kReflect     ? size - 1
                         : border == Border::kSymmetric ? size
                                                        : kLongestSide;
    return std::min(before, after) >= 0 && std::max(before, after) <= most;
  };
  require(
      fits(padding.left, padding.right, old.width) && fits(padding.top, padding.bottom, old.height),
      "padding is negative or too wide");

  const int64_t step = old.packed_step();
  uint8_t* data = start_image(padding.top + old.height + padding.bottom,
                              padding.left + old.width + padding.right, step);
  const int64_t row_stride = view_.row_stride;
  uint8_t* inside = data + padding.top * row_stride;
  const bool is_constant = border == Border::kConstant;
  for (int64_t y = 0; y < old.height; ++y) {
    uint8_t* row = inside + y * row_stride + padding.left * step;
    pack_row(old, y, row);
    for (const Range side : {Range{-padding.left, padding.left}, {old.width, padding.right}}) {
      for (int64_t x = side.first; x < side.first + side.count; ++x) {
        copy_pixel(row + x * step,
                   is_constant ? padding.fill.data() : row + pixel_at(x, old.width, border) * step,
                   step);
      }
    }
  }
  for (const Range side : {Range{-padding.top, padding.top}, {old.height, padding.bottom}}) {
    for (int64_t y = side.first; y < side.first + side.count; ++y) {
      uint8_t* row = inside + y * row_stride;
      if (is_constant) {
        for (int64_t x = 0, width = view_.width; x < width; ++x) {
          copy_pixel(row + x * step, padding.fill.data(), step);
        }
      } else {
        std::memcpy(row, inside + pixel_at(y, old.height, border) * row_stride, row_stride);
      }
    }
  }
}

void Canvas::resize(const Resizing& resizing) {
  require_size(resizing.height, resizing.width);
  require_within(resizing.kept, resizing.height, resizing.width);
  if (resizing.filter == Filter::kNearest) return pick_nearest(resizing);

  // An axis that keeps its size has no pass.
  const auto weigh = [&](int64_t old_size, int64_t size, Range kept) -> std::optional<Weights> {
    if (old_size == size) return std::nullopt;
    return Weights(old_size, size, kept, resizing.filter, resizing.rounding);
  };
  const std::optional<Weights> down = weigh(view_.height, resizing.height, resizing.kept.rows);
  const std::optional<Weights> across = weigh(view_.width, resizing.width, resizing.kept.columns);
  crop({down ? down->read : resizing.kept.rows, across ? across->read : resizing.kept.columns});
  if (!view_.has_plain_rows()) pack();
  if (down && resizing.is_height_first) resize_height(*down);
  if (across) resize_width(*across);
  if (down && !resizing.is_height_first) resize_height(*down);
}

void Canvas::pick_nearest(const Resizing& resizing) {
  const View old = view_;
  const auto rows = nearest_pixels(old.height, resizing.height, resizing.kept.rows);
  const auto columns = nearest_pixels(old.width, resizing.width, resizing.kept.columns);
  const int64_t step = old.packed_step();
  uint8_t* data = start_image(resizing.kept.rows.count, resizing.kept.columns.count, step);
  for (int64_t y = 0; y < view_.height; ++y) {
    const uint8_t* in = old.row(rows[y]);
    uint8_t* out = data + y * view_.row_stride;
    for (const int64_t column : columns) {
      const uint8_t* pixel = in + column * old.step;
      out[0] = pixel[0];
      if (step != 1) {
        out[1] = pixel[old.channel_stride];
        out[2] = pixel[2 * old.channel_stride];
      }
      out += step;
    }
  }
}

std::vector<const uint8_t*> Canvas::readable_rows(int64_t reach,
                                                  std::vector<uint8_t>& spare) const {
  std::vector<const uint8_t*> rows(view_.height);
  for (int64_t y = 0; y < view_.height; ++y) rows[y] = view_.row(y);
  const auto is_near_end = [&](const uint8_t* row) { return end_ - row < reach; };
  spare.resize(std::count_if(rows.begin(), rows.end(), is_near_end) * reach);
  uint8_t* copy = spare.data();
  for (const uint8_t*& row : rows) {
    if (!is_near_end(row)) continue;
    std::memcpy(copy, row, view_.width * view_.step);
    row = std::exchange(copy, copy + reach);
  }
  return rows;
}

void Canvas::resize_width(const Weights& weights) {
  const View old = view_;
  const int64_t reach = (weights.first[weights.outputs - 1] + weights.stride) * old.step + kOverrun;
  std::vector<uint8_t> spare;
  const std::vector<const uint8_t*> rows = readable_rows(reach, spare);
  uint8_t* data = start_image(old.height, weights.outputs, old.packed_step());
  for (int64_t y = 0; y < old.height; y += 2) {
    const int64_t next = std::min(y + 1, old.height - 1);
    const uint8_t* const in[2] = {rows[y], rows[next]};
    uint8_t* const out[2] = {data + y * view_.row_stride, data + next * view_.row_stride};
    kernels_.resize_rows(weights, old.step, in, out);
  }
}

void Canvas::resize_height(const Weights& weights) {
  const int64_t bytes = view_.width * view_.step;
  std::vector<uint8_t> spare;
  const std::vector<const uint8_t*> rows = readable_rows(round_up(bytes, kOverrun), spare);
  uint8_t* data = start_image(weights.outputs, view_.width, view_.step);
  for (int64_t y = 0; y < weights.outputs; ++y) {
    kernels_.mix_rows(weights, y, &rows[weights.first[y]], bytes, data + y * view_.row_stride);
  }
}

template <class Edit>
void Canvas::edit_rows(Edit edit) {
  if (!is_ours_ || std::abs(view_.step) != view_.packed_step()) pack();
  const int64_t leftmost = std::min<int64_t>(0, (view_.width - 1) * view_.step);
  for (int64_t y = 0; y < view_.height; ++y) edit(const_cast<uint8_t*>(view_.row(y)) + leftmost);
}

void Canvas::blend(float level, float factor) {
  const int64_t bytes = view_.width * view_.packed_step();
  edit_rows([&](uint8_t* row) { kernels_.blend_bytes(row, bytes, level, factor); });
}

void Canvas::scale_brightness(float factor) { blend(0, bounded(factor)); }

void Canvas::scale_contrast(float factor) {
  int64_t sum = 0;
  edit_rows([&](const uint8_t* row) {
    sum += view_.channels == 1 ? std::accumulate(row, row + view_.width, uint32_t{0})
                               : kernels_.sum_greys(row, view_.width);
  });
  const int64_t count = view_.height * view_.width;
  const int64_t mean = (2 * sum + count) / (2 * count);
  blend(static_cast<float>(mean), bounded(factor));
}

void Canvas::scale_saturation(float factor) {
  if (view_.channels == 1) return;
  const float safe = bounded(factor);
  edit_rows([&](uint8_t* row) { kernels_.saturate(row, view_.width, safe); });
}

void Canvas::shift_hue(int shift) {
  if (view_.channels == 1) return;
  edit_rows([&](uint8_t* row) { kernels_.shift_hue(row, view_.width, shift & 255); });
}

void Canvas::solarize(uint8_t threshold) {
  const int64_t bytes = view_.width * view_.packed_step();
  edit_rows([&](uint8_t* row) { kernels_.solarize(row, bytes, threshold); });
}

void Canvas::pick_channels(int red, int green, int blue) {
  require(std::min({red, green, blue}) >= 0 && std::max({red, green, blue}) <= 2,
          "a channel must be 0, 1 or 2");
  if (view_.channels == 1) return;
  edit_rows([&](uint8_t* row) { kernels_.pick_channels(row, view_.width, red, green, blue); });
}

void Canvas::scale_tensor_contrast(float factor, float mean, bool fma) {
  if (view_.channels == 1) return;
  edit_rows([&](uint8_t* row) { kernels_.tensor_contrast(row, view_.width, mean, factor, fma); });
}

void Canvas::scale_tensor_saturation(float factor, bool fma) {
  if (view_.channels == 1) return;
  edit_rows([&](uint8_t* row) { kernels_.tensor_saturate(row, view_.width, factor, fma); });
}

void Canvas::shift_tensor_hue(float shift) {
  require(shift >= -0.5f && shift <= 0.5f, "a hue must shift by half a turn at most");
  if (view_.channels == 1) return;
  edit_rows([&](uint8_t* row) { kernels_.tensor_shift_hue(row, view_.width, shift); });
}

}  // namespace shmloader::image
