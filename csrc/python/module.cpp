// shmloader._C. shmloader/_base/extension_api.pyi documents what it offers.
#include "cpython/pyapi.h"
// Python.h comes first.
#include <csignal>

#include "cpython/leaf_memory.h"
#include "memory/headroom.h"
#include "python/arrays.h"
#include "python/batches.h"
#include "python/objects.h"
#include "python/ports.h"
#include "torch/allocator.h"
#include "torch/tensors.h"

namespace shmloader {
namespace {

py::Ref bind_torch(PyObject* arguments) {
  tensors::bind(arguments);
  return py::none();
}

py::Ref use_stable_abi(PyObject* find_operator) {
  tensors::use_stable_abi(find_operator);
  return py::none();
}

py::Ref use_dlpack(PyObject* arguments) {
  tensors::use_dlpack(arguments);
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
    int can_swap;
    py::parse(PyTuple_GetItem(arguments, i), "Kyyp", &limit_bytes, &usage_file, &stat_file,
              &can_swap);
    limits.push_back({limit_bytes, usage_file, stat_file, can_swap != 0});
  }
  set_cgroup_limits(std::move(limits));
  return py::none();
}

py::Ref list_memory_rooms(PyObject*) {
  py::Ref list(PyList_New(0));
  for (const Room& room : memory_rooms()) {
    const py::Ref pair(Py_BuildValue("KK", static_cast<unsigned long long>(room.free_bytes),
                                     static_cast<unsigned long long>(room.total_bytes)));
    py::check(PyList_Append(list.get(), pair.get()));
  }
  return list;
}

py::Ref set_python_handler(PyObject* arguments) {
  PyObject *setter, *handler;
  int number;
  py::parse(arguments, "OiO", &setter, &number, &handler);
  struct sigaction native = {};
  sigaction(number, nullptr, &native);
  py::Ref before(PyObject_CallFunction(setter, "iO", number, handler));
  sigaction(number, &native, nullptr);
  return before;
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
  Leaf leaf = tensors::byte_leaf(lease->data(), size);
  return py::Ref::borrow(PyList_GetItem(tensors::make({{&leaf, lease}}).get(), 0));
}

py::Ref collate_samples(PyObject* arguments) {
  PyObject *samples, *fallback;
  int as_arrays;
  py::parse(arguments, "pOO", &as_arrays, &fallback, &samples);
  return collate(samples, as_arrays, fallback);
}

// Lends to what it calls: a worker's ring, or blocks that it recycles.
struct Lender {
  explicit Lender(PyObject* arguments) {
    int from_ring;
    py::parse(arguments, "p", &from_ring);
    if (!from_ring) recycler = &Recycler::instance();
  }
  ~Lender() { rest(nullptr); }

  py::Ref call(PyObject* arguments) {
    PyObject *function, *argument;
    py::parse(arguments, "OO", &function, &argument);
    const loans::Scope scope(recycler);
    return arrays::call_borrowing(function, argument);
  }

  py::Ref gather_rows(PyObject* arguments) {
    PyObject *dataset, *indices, *describe;
    int as_arrays;
    py::parse(arguments, "OOpO", &dataset, &indices, &as_arrays, &describe);
    const loans::Scope scope(recycler);
    return gather(dataset, indices, as_arrays, describe);
  }

  py::Ref rest(PyObject*) {
    if (recycler) recycler->clear();
    return py::none();
  }

  Recycler* recycler = nullptr;
};

py::Ref let_torch_borrow(PyObject*) {
  tensors::let_allocator_borrow();
  return py::none();
}

py::Ref bind_codec(PyObject* arguments) {
  objects::bind(arguments);
  return py::none();
}

py::Ref unpack(PyObject* message) { return objects::decode_bytes(py::view_of(message)); }

py::Ref create_module() {
  static PyMethodDef functions[] = {py::function<bind_torch>("bind_torch"),
                                    py::function<use_stable_abi, METH_O>("use_stable_abi"),
                                    py::function<use_dlpack>("use_dlpack"),
                                    py::function<transport>("transport"),
                                    py::function<watch_cgroups>("watch_cgroups"),
                                    py::function<list_memory_rooms>("memory_rooms"),
                                    py::function<set_python_handler>("set_python_handler"),
                                    py::function<create_file>("create_file"),
                                    py::function<empty_bytes>("empty_bytes"),
                                    py::function<collate_samples>("collate"),
                                    py::function<let_torch_borrow>("let_torch_borrow"),
                                    py::function<objects::count_bytes, METH_O>("count_bytes"),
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
#ifdef Py_GIL_DISABLED
  py::check(PyUnstable_Module_SetGIL(module.get(), Py_MOD_GIL_NOT_USED));
#endif
  using Lending = py::Class<Lender>;
  static PyMethodDef lender_methods[] = {
      // The user's collate must not hold up other threads.
      Lending::method<&Lender::call, METH_VARARGS, py::NoTurn>("call"),
      Lending::method<&Lender::gather_rows>("gather"),
      Lending::method<&Lender::rest>("rest"),
      {}};
  Lending::add_to(module.get(), "shmloader._C.Lender", lender_methods);
  add_memory_class(module.get());
  objects::add_collector_class(module.get());
  add_consumer_classes(module.get());
  add_worker_class(module.get());
  add_store_class(module.get());
  return module;
}

}  // namespace
}  // namespace shmloader

PyMODINIT_FUNC PyInit__C() { return shmloader::py::guarded(shmloader::create_module); }
