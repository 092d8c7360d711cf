#include "python/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

#include "cpython/leaf_memory.h"

#if NPY_ABI_VERSION < 0x02000000
#define PyDataType_METADATA(dtype) ((dtype)->metadata)
#endif

namespace shmloader::arrays {
namespace {

static_assert(sizeof(npy_intp) == sizeof(int64_t), "shmloader needs a 64-bit platform");

PyArrayObject* as_array(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

PyDataMem_Handler lending_handler = {
    "shmloader",
    1,
    {nullptr, [](void*, size_t size) { return loans::allocate(size, std::malloc); },
     // Zeroed arrays are often huge and barely touched, which calloc does for free.
     [](void*, size_t count, size_t item_size) { return std::calloc(count, item_size); },
     [](void*, void* data, size_t size) { return loans::reallocate(data, size); },
     [](void*, void* data, size_t) { loans::release(data, std::free); }}};

}  // namespace

void import_numpy() { py::check(_import_array()); }

bool is_array(PyObject* object) { return PyArray_CheckExact(object); }

bool is_plain(PyObject* object) {
  if (!PyArray_CheckExact(object)) return false;
  PyArray_Descr* dtype = PyArray_DESCR(as_array(object));
  return PyTypeNum_ISNUMBER(dtype->type_num) && PyArray_ISNOTSWAPPED(as_array(object)) &&
         PyDataType_METADATA(dtype) == nullptr && !PyDataType_HASFIELDS(dtype);
}

bool is_strided(PyObject* object) {
  return is_array(object) && !PyArray_ISONESEGMENT(as_array(object));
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

uint64_t byte_count(PyObject* array) {
  return static_cast<uint64_t>(PyArray_NBYTES(as_array(array)));
}

char kind_of(PyObject* array) { return PyArray_DESCR(as_array(array))->kind; }

int64_t dtype_for_number(char kind) {
  return kind == 'b' ? NPY_BOOL : kind == 'i' ? NPY_INT64 : NPY_FLOAT64;
}

bool is_integer(PyObject* object) {
  return PyArray_IsScalar(object, Integer) && !PyArray_IsScalar(object, Timedelta);
}

py::Ref make(const Leaf& leaf, LeaseRef lease) {
  return make(leaf, memory_object(std::move(lease)));
}

py::Ref make(const Leaf& leaf, py::Ref owner) {
  // NumPy derives the strides, so that those of dimensions of size one are the usual ones too.
  const bool fortran = leaf.element_count() > 0 && !leaf.is_c_contiguous();
  py::Ref array(PyArray_New(&PyArray_Type, static_cast<int>(leaf.sizes.size()),
                            reinterpret_cast<const npy_intp*>(leaf.sizes.data()),
                            static_cast<int>(leaf.dtype), nullptr, leaf.data, 0,
                            fortran ? NPY_ARRAY_FARRAY : NPY_ARRAY_CARRAY, nullptr));
  py::check(PyArray_SetBaseObject(as_array(array.get()), owner.release()));
  return array;
}

py::Ref call_borrowing(PyObject* function, PyObject* argument) {
  static PyObject* handler =
      py::Ref(PyCapsule_New(&lending_handler, "mem_handler", nullptr)).release();
  const py::Ref before(PyDataMem_SetHandler(handler));
  PyObject* result = PyObject_CallFunctionObjArgs(function, argument, nullptr);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(PyDataMem_SetHandler(before.get()));
  PyErr_Restore(type, value, traceback);
  return py::Ref(result);
}

}  // namespace shmloader::arrays
