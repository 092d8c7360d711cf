// shmloader._C. shmloader/_base/extension_api.pyi documents what it offers.
#include "python/pyapi.h"
// Python.h comes first.
#include "memory/headroom.h"
#include "python/arrays.h"
#include "python/leaf_memory.h"
#include "python/objects.h"
#include "python/ports.h"
#include "torch/tensors.h"

namespace shmloader {
namespace {

py::Ref bind_torch(PyObject* arguments) {
  tensors::bind(arguments);
  return py::none();
}

py::Ref transport(PyObject*) {
  return py::Ref(PyUnicode_FromString(SharedFile::create(0).is_memfd() ? "memfd" : "posix"));
}

py::Ref watch_cgroups(PyObject* arguments) {
  std::vector<CgroupLimit> limits;
  for (Py_ssize_t i = 0; i < PyTuple_Size(arguments); ++i) {
    unsigned long long limit_bytes;
    const char *usage_file, *stat_file;
    py::parse(PyTuple_GetItem(arguments, i), "Kss", &limit_bytes, &usage_file, &stat_file);
    limits.push_back({limit_bytes, usage_file, stat_file});
  }
  set_cgroup_limits(std::move(limits));
  return py::none();
}

py::Ref create_file(PyObject* arguments) {
  unsigned long long size;
  py::parse(arguments, "K", &size);
  SharedFile file;
  py::without_gil([&] {
    require_headroom(size);
    file = SharedFile::create(size);
    file.commit({0, size});
  });
  return py::Ref(PyLong_FromLong(file.release()));
}

py::Ref empty_bytes(PyObject* arguments) {
  unsigned long long size;
  py::parse(arguments, "K", &size);
  LeaseRef lease;
  py::without_gil([&] { lease = allocate_leaf(size); });
  const Leaf leaf = tensors::byte_leaf(lease->data(), size);
  return py::Ref::borrow(PyList_GetItem(tensors::make({{&leaf, lease}}).get(), 0));
}

py::Ref stack(PyObject* arguments) {
  PyObject* samples;
  int arrays_stay_arrays;
  py::parse(arguments, "Op", &samples, &arrays_stay_arrays);
  return objects::stack(samples, arrays_stay_arrays);
}

py::Ref call_allocating_in_ring(PyObject* arguments) {
  PyObject *function, *argument;
  py::parse(arguments, "OO", &function, &argument);
  return arrays::call_allocating_in_ring(function, argument);
}

py::Ref bind_codec(PyObject* arguments) {
  objects::bind(arguments);
  return py::none();
}

py::Ref unpack(PyObject* message) {
  return objects::decode(Unpacked(py::view_of(message), nullptr, 0));
}

py::Ref create_module() {
  static PyMethodDef functions[] = {
      py::function<bind_torch>("bind_torch"),
      py::function<transport>("transport"),
      py::function<watch_cgroups>("watch_cgroups"),
      py::function<create_file>("create_file"),
      py::function<empty_bytes>("empty_bytes"),
      py::function<stack>("stack"),
      py::function<call_allocating_in_ring>("call_allocating_in_ring"),
      py::function<bind_codec>("bind_codec"),
      py::function<objects::pack_into_bytes, METH_O>("pack"),
      py::function<unpack, METH_O>("unpack"),
      py::function<objects::leaf_at, METH_O>("leaf_at"),
      py::function<wait_for_result>("wait_for_result"),
      {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                   "shmloader._C",
                                   nullptr,
                                   -1,
                                   functions,
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr};
  arrays::import_numpy();
  py::Ref module(PyModule_Create(&definition));
  add_memory_class(module.get());
  objects::add_collector_class(module.get());
  add_consumer_classes(module.get());
  add_worker_class(module.get());
  return module;
}

}  // namespace
}  // namespace shmloader

PyMODINIT_FUNC PyInit__C() { return shmloader::py::guarded(shmloader::create_module); }
