// For an instruction set that the compiler assumes anyway, so that the colour loops need no
// wrappers.
#pragma once

#include "image/colour.h"
#include "image/kernels.h"
#include "image/tensor_colour.h"

namespace shmloader::image {

constexpr Kernels with_plain_colour(const char* name, decltype(Kernels::resize_rows) resize_rows,
                                    decltype(Kernels::mix_rows) mix_rows) {
  return {name,
          resize_rows,
          mix_rows,
          colour::blend_bytes,
          colour::saturate,
          colour::shift_hue,
          colour::sum_greys,
          colour::solarize,
          colour::pick_channels,
          tensor_colour::contrast,
          tensor_colour::saturate,
          tensor_colour::shift_hue};
}

}  // namespace shmloader::image
