#include "python/ports.h"
// Python.h comes first.
#include "image/canvas.h"
#include "image/warp.h"
#include "python/pillow_memory.h"

namespace shmloader {
namespace {

const image::WarpKernels& kernels() {
  static const image::WarpKernels* const fastest = image::available_warp_kernels().front();
  return *fastest;
}

// The caller's arguments keep the memory alive.
image::PackedImage packed_image(PyObject* description) {
  PyObject* memory;
  int height, width, channels;
  py::parse(description, "Oiii", &memory, &height, &width, &channels);
  image::require_size(height, width);
  const std::string_view bytes = bytes_of(memory);
  const int step = channels == 1 ? 1 : 4;
  if (static_cast<int64_t>(bytes.size()) != int64_t{height} * width * step) {
    throw std::invalid_argument("an image's memory must fit its size");
  }
  return {reinterpret_cast<const uint8_t*>(bytes.data()), height, width, step};
}

template <class Write>
py::Ref new_pixels(int64_t height, int64_t width, int64_t step, Write write) {
  image::require_size(height, width);
  py::Ref bytes(PyBytes_FromStringAndSize(nullptr, height * width * step));
  auto* out = reinterpret_cast<uint8_t*>(PyBytes_AsString(bytes.get()));
  if (height * width < kPixelsWorthTheGil) {
    write(out);
  } else {
    py::without_gil([&] { write(out); });
  }
  return bytes;
}

py::Ref warp_image(PyObject* arguments) {
  PyObject *description, *fill;
  image::Warp warp{};
  auto& m = warp.matrix;
  int is_bicubic;
  py::parse(arguments, "O!ii(dddddd)pS", &PyTuple_Type, &description, &warp.height, &warp.width,
            &m[0], &m[1], &m[2], &m[3], &m[4], &m[5], &is_bicubic, &fill);
  warp.is_bicubic = is_bicubic != 0;
  warp.fill.fill(255);
  py::view_of(fill).copy(reinterpret_cast<char*>(warp.fill.data()), warp.fill.size());
  const image::PackedImage source = packed_image(description);
  return new_pixels(warp.height, warp.width, source.step,
                    [&](uint8_t* out) { kernels().warp(source, warp, out); });
}

py::Ref smooth_image(PyObject* arguments) {
  PyObject* description;
  py::parse(arguments, "O!", &PyTuple_Type, &description);
  const image::PackedImage source = packed_image(description);
  return new_pixels(source.height, source.width, source.step,
                    [&](uint8_t* out) { kernels().smooth(source, out); });
}

}  // namespace

void add_warp_functions(PyObject* module) {
  static PyMethodDef functions[] = {
      py::function<warp_image>("warp_image"), py::function<smooth_image>("smooth_image"), {}};
  py::check(PyModule_AddFunctions(module, functions));
}

}  // namespace shmloader
