// A PIL image's pixels, as `pillow.memory_of` gives them to the kernels.
#pragma once

#include "cpython/pyapi.h"

namespace shmloader {

// Smaller images are done before another thread could take the GIL.
constexpr int64_t kPixelsWorthTheGil = 64 * 64;

// Of the Arrow C data interface, by which Pillow lends its memory.
struct ArrowArray {
  int64_t length, null_count, offset, buffer_count, child_count;
  const char** buffers;
  ArrowArray** children;
};

// `memory` is a bytes object or an Arrow capsule.
inline std::string_view bytes_of(PyObject* memory) {
  if (PyBytes_Check(memory)) return py::view_of(memory);
  const auto* array = static_cast<ArrowArray*>(PyCapsule_GetPointer(memory, "arrow_array"));
  if (array == nullptr) throw py::Error{};
  if (array->child_count == 1) array = array->children[0];
  if (array->buffer_count != 2 || array->offset != 0) {
    throw std::invalid_argument("an Arrow array must be flat");
  }
  return {array->buffers[1], static_cast<size_t>(array->length)};
}

}  // namespace shmloader
