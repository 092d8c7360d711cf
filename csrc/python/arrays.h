// NumPy arrays to leaves and back, and NumPy's allocator.
#pragma once

#include "cpython/pyapi.h"
// Python.h comes first.
#include "memory/lease.h"
#include "wire/layout.h"

namespace shmloader::arrays {

void import_numpy();

// Of exactly the class ndarray.
bool is_array(PyObject* object);
// Of exactly the class ndarray, with a built-in number type in the machine's byte order.
bool is_plain(PyObject* object);
// Of exactly the class ndarray, and in neither C nor Fortran order.
bool is_strided(PyObject* object);
Leaf describe(PyObject* array);
uint64_t byte_count(PyObject* array);
// 'b', 'i', 'u', 'f' or 'c'.
char kind_of(PyObject* array);
// NumPy's number for the dtype of a Python bool ('b'), int ('i') or float ('f').
int64_t dtype_for_number(char kind);
// Whether it is a NumPy scalar of a signed or unsigned integer type.
bool is_integer(PyObject* object);
py::Ref make(const Leaf& leaf, LeaseRef lease);
// `owner` keeps `leaf.data` valid.
py::Ref make(const Leaf& leaf, py::Ref owner);

// Returns function(argument). While it runs, this thread's new arrays take their memory from
// `loans`.
py::Ref call_borrowing(PyObject* function, PyObject* argument);

}  // namespace shmloader::arrays
