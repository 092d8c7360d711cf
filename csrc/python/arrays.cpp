#include "python/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

#include <unordered_map>

#include "memory/fork_lock.h"
#include "python/leaf_memory.h"

namespace shmloader::arrays {
namespace {

static_assert(sizeof(npy_intp) == sizeof(int64_t), "shmloader needs a 64-bit platform");

PyArrayObject* as_array(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

// What NumPy holds of the ring, by address. Guarded by ForkLock.
auto& lent = *new std::unordered_map<void*, LeaseRef>;
bool lent_since_last_batch = false;  // Guarded by ForkLock.
int calls_to_leave_on_heap = 0;      // Guarded by the GIL.

void* ring_malloc(void*, size_t size) {
  if (size >= small_leaf_limit()) {
    try {
      ForkLock lock;
      if (LeaseRef lease = worker_ring()->allocate(size)) {
        void* data = lease->data();
        lent.emplace(data, std::move(lease));
        lent_since_last_batch = true;
        return data;
      }
    } catch (const std::exception&) {
      // malloc's pages are lazy, and packing reports the shortage if the array has to travel.
    }
  }
  return std::malloc(size);
}

// Zeroed arrays are often huge and barely touched, which calloc does for free and a ring does not.
void* ring_calloc(void*, size_t count, size_t item_size) { return std::calloc(count, item_size); }

void ring_free(void*, void* data, size_t) {
  if (reinterpret_cast<uintptr_t>(data) % page_size() == 0) {
    ForkLock lock;
    if (lent.erase(data) != 0) return;
  }
  std::free(data);
}

void* ring_realloc(void*, void* data, size_t size) {
  ForkLock lock;
  const auto found = lent.find(data);
  if (found == lent.end()) return std::realloc(data, size);
  void* moved = std::malloc(size);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, data, std::min(size, found->second->size()));
  lent.erase(found);
  return moved;
}

PyDataMem_Handler ring_handler = {
    "shmloader_ring", 1, {nullptr, ring_malloc, ring_calloc, ring_realloc, ring_free}};

}  // namespace

void import_numpy() { py::check(_import_array()); }

bool is_array(PyObject* object) { return PyArray_CheckExact(object); }

bool is_plain(PyObject* object) {
  if (!PyArray_CheckExact(object)) return false;
  PyArray_Descr* dtype = PyArray_DESCR(as_array(object));
  return PyTypeNum_ISNUMBER(dtype->type_num) && PyArray_ISNOTSWAPPED(as_array(object)) &&
         PyDataType_METADATA(dtype) == nullptr && !PyDataType_HASFIELDS(dtype);
}

Leaf describe(PyObject* object) {
  PyArrayObject* array = as_array(object);
  const int rank = PyArray_NDIM(array);
  return {Leaf::kArray,
          PyArray_TYPE(array),
          PyArray_ITEMSIZE(array),
          PyArray_BYTES(array),
          Dims(PyArray_DIMS(array), PyArray_DIMS(array) + rank),
          Dims(PyArray_STRIDES(array), PyArray_STRIDES(array) + rank)};
}

char kind_of(PyObject* array) { return PyArray_DESCR(as_array(array))->kind; }

py::Ref make(const Leaf& leaf, LeaseRef lease) {
  // NumPy derives the strides, so that those of dimensions of size one are the usual ones too.
  const bool fortran = leaf.element_count() > 0 && !leaf.is_c_contiguous();
  py::Ref array(PyArray_New(&PyArray_Type, static_cast<int>(leaf.sizes.size()),
                            reinterpret_cast<const npy_intp*>(leaf.sizes.data()),
                            static_cast<int>(leaf.dtype), nullptr, leaf.data, 0,
                            fortran ? NPY_ARRAY_FARRAY : NPY_ARRAY_CARRAY, nullptr));
  py::check(
      PyArray_SetBaseObject(as_array(array.get()), memory_object(std::move(lease)).release()));
  return array;
}

py::Ref call_allocating_in_ring(PyObject* function, PyObject* argument) {
  if (!worker_ring()) throw std::logic_error("only a worker has a ring to allocate in");
  if (calls_to_leave_on_heap > 0) {
    --calls_to_leave_on_heap;
    return py::Ref(PyObject_CallFunctionObjArgs(function, argument, nullptr));
  }
  static PyObject* handler =
      py::Ref(PyCapsule_New(&ring_handler, "mem_handler", nullptr)).release();
  const py::Ref before(PyDataMem_SetHandler(handler));
  PyObject* result = PyObject_CallFunctionObjArgs(function, argument, nullptr);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(PyDataMem_SetHandler(before.get()));
  PyErr_Restore(type, value, traceback);
  return py::Ref(result);
}

void note_batch(bool sent_in_place) {
  constexpr int kSuspendedCalls = 32;
  ForkLock lock;
  if (lent_since_last_batch && !sent_in_place) calls_to_leave_on_heap = kSuspendedCalls;
  lent_since_last_batch = false;
}

}  // namespace shmloader::arrays
