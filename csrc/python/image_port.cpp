#include "python/ports.h"
// Python.h comes first.
#include <atomic>
#include <functional>
#include <initializer_list>

#include "image/canvas.h"
#include "python/arrays.h"
#include "python/pillow_memory.h"
#include "torch/tensors.h"

namespace shmloader {
namespace {

using image::Canvas;
using image::View;
using Edit = std::function<void(Canvas&)>;

std::atomic<const image::Kernels*> kernels{nullptr};

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// The image to be edited. The caller's arguments keep it alive.
struct Source {
  explicit Source(PyObject* source) {
    if (PyTuple_Check(source)) {
      read_packed(source);
    } else if (arrays::is_plain(source)) {
      Leaf leaf = arrays::describe(source);
      if (leaf.sizes.size() == 2) {
        leaf.sizes.push_back(1);
        leaf.strides.push_back(1);
      }
      read_strided(leaf, 0, 1, 2);
    } else {
      require(tensors::is_plain(source), "a tensor must be an ordinary one in CPU memory");
      tensor = std::move(tensors::inspect(py::Ref(PyTuple_Pack(1, source)).get())[0]);
      read_strided(tensor.leaf, 1, 2, 0);
    }
  }

  void read_packed(PyObject* description) {
    PyObject* memory;
    int height, width, channels;
    py::parse(description, "Oiii", &memory, &height, &width, &channels);
    const std::string_view bytes = bytes_of(memory);
    const int64_t step = channels == 1 ? 1 : 4;
    require(bytes.size() % step == 0 &&
                static_cast<int64_t>(bytes.size()) / step == int64_t{height} * width,
            "an image's memory must fit its size");
    const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
    view = {data, height, width, channels, width * step, step, 1};
  }

  void read_strided(const Leaf& leaf, int y, int x, int channel) {
    require(leaf.sizes.size() == 3 && leaf.item_size == 1, "an image must be 8-bit, and one only");
    view = {reinterpret_cast<const uint8_t*>(leaf.data),
            leaf.sizes[y],
            leaf.sizes[x],
            leaf.sizes[channel],
            leaf.strides[y],
            leaf.strides[x],
            leaf.strides[channel]};
  }

  View view;
  tensors::Inspected tensor;
};

// `names` are in the order of the enumerators.
template <class Enum>
Enum named(std::string_view name, std::initializer_list<std::string_view> names) {
  for (const std::string_view& known : names) {
    if (known == name) return static_cast<Enum>(&known - names.begin());
  }
  throw std::invalid_argument("an edit has an unknown setting");
}

Edit parse_pad(PyObject* edit) {
  const char *name, *border;
  int left, top, right, bottom;
  std::array<uint8_t, 4> fill{};
  py::parse(edit, "siiiis(bbb)", &name, &left, &top, &right, &bottom, &border, &fill[0], &fill[1],
            &fill[2]);
  const auto kind = named<image::Border>(border, {"constant", "edge", "reflect", "symmetric"});
  const image::Padding padding{left, top, right, bottom, kind, fill};
  return [=](Canvas& canvas) { canvas.pad(padding); };
}

Edit parse_resize(PyObject* edit) {
  const char *name, *filter, *rounding;
  int height, width, is_height_first, top, left, rows, columns;
  py::parse(edit, "siisspiiii", &name, &height, &width, &filter, &rounding, &is_height_first, &top,
            &left, &rows, &columns);
  const image::Resizing resizing{height,
                                 width,
                                 {{top, rows}, {left, columns}},
                                 named<image::Filter>(filter, {"nearest", "bilinear", "bicubic"}),
                                 named<image::Rounding>(rounding, {"pillow", "torch"}),
                                 is_height_first != 0};
  return [=](Canvas& canvas) { canvas.resize(resizing); };
}

Edit parse_edit(PyObject* edit) {
  PyObject* first = PyTuple_GetItem(edit, 0);
  const char* text = first ? PyUnicode_AsUTF8AndSize(first, nullptr) : nullptr;
  if (text == nullptr) throw py::Error{};
  const std::string_view name = text;
  if (name == "flip_left_right") return &Canvas::flip_left_right;
  if (name == "flip_top_bottom") return &Canvas::flip_top_bottom;
  if (name == "pad") return parse_pad(edit);
  if (name == "resize") return parse_resize(edit);
  if (name == "crop") {
    int top, left, height, width;
    py::parse(edit, "siiii", &text, &top, &left, &height, &width);
    return [=](Canvas& canvas) { canvas.crop({{top, height}, {left, width}}); };
  }
  if (name == "hue") {
    int shift;
    py::parse(edit, "si", &text, &shift);
    return [=](Canvas& canvas) { canvas.shift_hue(shift); };
  }
  if (name == "solarize") {
    uint8_t threshold;
    py::parse(edit, "sb", &text, &threshold);
    return [=](Canvas& canvas) { canvas.solarize(threshold); };
  }
  if (name == "channels") {
    int red, green, blue;
    py::parse(edit, "siii", &text, &red, &green, &blue);
    return [=](Canvas& canvas) { canvas.pick_channels(red, green, blue); };
  }
  float factor;
  if (name == "tensor_contrast") {
    float mean;
    int fma;
    py::parse(edit, "sffp", &text, &factor, &mean, &fma);
    return [=](Canvas& canvas) { canvas.scale_tensor_contrast(factor, mean, fma != 0); };
  }
  if (name == "tensor_saturation") {
    int fma;
    py::parse(edit, "sfp", &text, &factor, &fma);
    return [=](Canvas& canvas) { canvas.scale_tensor_saturation(factor, fma != 0); };
  }
  py::parse(edit, "sf", &text, &factor);
  if (name == "tensor_hue") return [=](Canvas& canvas) { canvas.shift_tensor_hue(factor); };
  if (name == "brightness") return [=](Canvas& canvas) { canvas.scale_brightness(factor); };
  if (name == "contrast") return [=](Canvas& canvas) { canvas.scale_contrast(factor); };
  require(name == "saturation", "unknown edit");
  return [=](Canvas& canvas) { canvas.scale_saturation(factor); };
}

// Makes the edits, and hands `write` the result, which must have `pixel_count` pixels.
template <class Write>
void render(const View& source, PyObject* edit_list, int64_t pixel_count, Write write) {
  std::vector<Edit> edits;
  for (Py_ssize_t i = 0; i < PyList_Size(edit_list); ++i) {
    edits.push_back(parse_edit(py::list_item(edit_list, i).get()));
  }
  const auto work = [&] {
    thread_local image::Workspace workspace;
    Canvas canvas(source, *kernels, workspace);
    for (const Edit& edit : edits) edit(canvas);
    const View& result = canvas.view();
    require(result.height * result.width == pixel_count, "the output must fit the edited image");
    write(result);
  };
  image::require_size(source.height, source.width);
  if (std::max(pixel_count, source.height * source.width) < kPixelsWorthTheGil) return work();
  py::without_gil(work);
}

py::Ref render_values(PyObject* arguments) {
  PyObject *image, *edits, *items;
  unsigned long long address;
  long long pixel_count;
  int as_planes;
  py::parse(arguments, "OO!SKLp", &image, &PyList_Type, &edits, &items, &address, &pixel_count,
            &as_planes);
  const Source source(image);
  const std::string_view table = py::view_of(items);
  render(source.view, edits, pixel_count, [&](const View& result) {
    const int64_t item_size = static_cast<int64_t>(table.size()) / (256 * result.channels);
    image::look_up(result, {table.data(), item_size}, as_planes, reinterpret_cast<void*>(address));
  });
  return py::none();
}

py::Ref render_bytes(PyObject* arguments) {
  PyObject *image, *edits;
  int height, width;
  py::parse(arguments, "OO!ii", &image, &PyList_Type, &edits, &height, &width);
  const Source source(image);
  image::require_size(height, width);
  const int64_t count = int64_t{height} * width, step = source.view.packed_step();
  py::Ref bytes(PyBytes_FromStringAndSize(nullptr, count * step));
  auto* out = reinterpret_cast<uint8_t*>(PyBytes_AsString(bytes.get()));
  render(source.view, edits, count, [&](const View& result) {
    for (int64_t y = 0; y < result.height; ++y) {
      image::pack_row(result, y, out + y * result.width * step);
    }
  });
  return bytes;
}

py::Ref image_kernels(PyObject*) {
  py::Ref names(PyList_New(0));
  for (const image::Kernels* each : image::available_kernels()) {
    py::check(PyList_Append(names.get(), py::Ref(PyUnicode_FromString(each->name)).get()));
  }
  return names;
}

py::Ref use_image_kernels(PyObject* arguments) {
  const char* name;
  py::parse(arguments, "s", &name);
  for (const image::Kernels* each : image::available_kernels()) {
    if (std::string_view(each->name) == name) {
      kernels = each;
      return py::none();
    }
  }
  throw std::invalid_argument("this processor cannot run those kernels");
}

}  // namespace

void add_image_functions(PyObject* module) {
  static PyMethodDef functions[] = {py::function<render_values>("render_values"),
                                    py::function<render_bytes>("render_bytes"),
                                    py::function<image_kernels>("image_kernels"),
                                    py::function<use_image_kernels>("use_image_kernels"),
                                    {}};
  kernels = image::available_kernels().front();
  py::check(PyModule_AddFunctions(module, functions));
}

}  // namespace shmloader
