// shmloader._C. shmloader/_base/extension_api.pyi documents what it offers.
#include "cpython/pyapi.h"
// Python.h comes first.
#include <algorithm>
#include <csignal>

#include "cpython/leaf_memory.h"
#include "memory/headroom.h"
#include "python/arrays.h"
#include "python/batches.h"
#include "python/objects.h"
#include "python/ports.h"
#include "python/stacker.h"
#include "torch/allocator.h"
#include "torch/tensors.h"
#include "worker/lifeline.h"
#include "worker/open_files.h"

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

std::atomic<bool> libraries_borrow{false};

// Gives a batch in the making its memory: from a `SpareStorages`, or else from the worker's ring.
struct Lender {
  explicit Lender(PyObject* arguments) {
    PyObject* given;
    py::parse(arguments, "O", &given);
    if (given != Py_None) spare = py::Ref::borrow(given);
  }

  py::Ref call(PyObject* arguments) {
    PyObject *function, *argument;
    py::parse(arguments, "OO", &function, &argument);
    const loans::Scope scope(spare.get() == nullptr);
    const Scoped storages(Stacker::spare_storages, spare.get());
    if (scope.is_sent && libraries_borrow) return arrays::call_borrowing(function, argument);
    return py::Ref(PyObject_CallFunctionObjArgs(function, argument, nullptr));
  }

  py::Ref gather_rows(PyObject* arguments) {
    PyObject *dataset, *indices, *describe;
    int as_arrays;
    py::parse(arguments, "OOpO", &dataset, &indices, &as_arrays, &describe);
    const loans::Scope scope(spare.get() == nullptr);
    const Scoped storages(Stacker::spare_storages, spare.get());
    return gather(dataset, indices, as_arrays, describe);
  }

  py::Ref rest(PyObject*) {
    return spare.get() ? py::Ref(PyObject_CallMethod(spare.get(), "rest", nullptr)) : py::none();
  }

  py::Ref spare;
};

py::Ref let_libraries_borrow(PyObject*) {
  if (!worker_ring()) throw std::logic_error("only a worker has a ring to lend");
  tensors::let_allocator_borrow();
  libraries_borrow = true;
  return py::none();
}

py::Ref tune_malloc(PyObject*) {
  keep_freed_memory();
  return py::none();
}

py::Ref let_leases_trim(PyObject*) {
  let_leases_trim_heap();
  return py::none();
}

py::Ref list_open_files(PyObject*) {
  std::vector<OpenFile> files;
  py::without_gil([&] { files = find_open_files(); });
  return py::bytes({reinterpret_cast<const char*>(files.data()), files.size() * sizeof(OpenFile)});
}

py::Ref reopen(PyObject* found) {
  const std::string_view bytes = py::view_of(found);
  std::vector<OpenFile> files(bytes.size() / sizeof(OpenFile));
  std::copy_n(bytes.data(), files.size() * sizeof(OpenFile), reinterpret_cast<char*>(files.data()));
  const py::Ref inherited(PyDict_New());
  for (const auto& [fd, kept] : reopen_files(files)) {
    py::check(PyDict_SetItem(inherited.get(), py::Ref(PyLong_FromLong(fd)).get(),
                             py::Ref(PyLong_FromLong(kept)).get()));
  }
  const bool any_locked =
      std::any_of(files.begin(), files.end(), [](const OpenFile& file) { return file.is_locked; });
  return py::Ref(PyTuple_Pack(2, inherited.get(), any_locked ? Py_True : Py_False));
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
                                    py::function<let_libraries_borrow>("let_libraries_borrow"),
                                    py::function<tune_malloc>("tune_malloc"),
                                    py::function<let_leases_trim>("let_leases_trim_heap"),
                                    py::function<list_open_files>("find_open_files"),
                                    py::function<reopen, METH_O>("reopen_files"),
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
  add_image_functions(module.get());
  add_warp_functions(module.get());
  return module;
}

}  // namespace
}  // namespace shmloader

PyMODINIT_FUNC PyInit__C() { return shmloader::py::guarded(shmloader::create_module); }
