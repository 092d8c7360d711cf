// One image on its way through a run of edits. It never writes to its source.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "image/kernels.h"
#include "image/view.h"

namespace shmloader::image {

// With sides up to this, no offset or sum overflows.
constexpr int64_t kLongestSide = 1 << 20;
void require_size(int64_t height, int64_t width);

struct Box {
  Range rows, columns;
};

enum class Border { kConstant, kEdge, kReflect, kSymmetric };

struct Padding {
  int64_t left, top, right, bottom;
  Border border;
  std::array<uint8_t, 4> fill;
};

struct Resizing {
  int64_t height, width;
  Box kept;  // Only this part of the result is computed, and it becomes the image.
  Filter filter;
  Rounding rounding;
  bool is_height_first;  // Each pass rounds to bytes, so their order shows.
};

// Memory for two images: a pass reads one and writes the other.
class Workspace {
 public:
  // The memory that was not the last to be taken. It holds `size` bytes or more.
  uint8_t* take(int64_t size);
  // Frees what only an unusually large image needs.
  void trim();

 private:
  struct Buffer {
    std::unique_ptr<uint8_t[]> bytes;
    int64_t size = 0;
  };
  Buffer buffers_[2];
};

// Every method throws std::invalid_argument for a size that is empty, too large or out of bounds.
class Canvas {
 public:
  Canvas(const View& source, const Kernels& kernels, Workspace& workspace);
  ~Canvas() { workspace_.trim(); }

  const View& view() const { return view_; }

  void crop(const Box& box);
  void flip_left_right();
  void flip_top_bottom();
  void pad(const Padding& padding);
  void resize(const Resizing& resizing);

  // As Pillow's ImageEnhance, and torchvision's adjust_hue with a shift in 256ths of a turn.
  void scale_brightness(float factor);
  void scale_contrast(float factor);
  void scale_saturation(float factor);
  void shift_hue(int shift);
  // Inverts the values from `threshold` up.
  void solarize(uint8_t threshold);
  // Each argument is the old channel that the new one is taken from.
  void pick_channels(int red, int green, int blue);

  // As torchvision's v2 on uint8 tensors, with a shift in turns. They leave one channel as it is.
  // `fma` says whether torch's weighted sums round only once.
  void scale_tensor_contrast(float factor, float mean, bool fma);
  void scale_tensor_saturation(float factor, bool fma);
  void shift_tensor_hue(float shift);

 private:
  // Makes a blank image the current one, and returns its first row. The last stays readable.
  uint8_t* start_image(int64_t height, int64_t width, int64_t step);
  void pack();
  // The rows, each of which can be read for `reach` bytes. Some may be copies, kept in `spare`.
  std::vector<const uint8_t*> readable_rows(int64_t reach, std::vector<uint8_t>& spare) const;
  // Calls `edit` with the bytes of each row, packed and in our own memory, but perhaps mirrored.
  template <class Edit>
  void edit_rows(Edit edit);

  void pick_nearest(const Resizing& resizing);
  void resize_width(const Weights& weights);
  void resize_height(const Weights& weights);
  void blend(float level, float factor);

  View view_;
  const uint8_t* end_;  // Of the memory that view_ lies in.
  bool is_ours_ = false;
  const Kernels& kernels_;
  Workspace& workspace_;
};

}  // namespace shmloader::image
