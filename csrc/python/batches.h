// Two ways to make a batch as torch's default collation would.
#pragma once

#include "cpython/pyapi.h"

namespace shmloader {

// Collates plain containers, numbers, tensors and arrays. Any other column goes to `fallback`.
py::Ref collate(PyObject* samples, bool as_arrays, PyObject* fallback);

// Takes rows straight from the tables behind a dataset; None if that could differ from loading and
// collating its samples. `describe` is that of shmloader/_fetch/tables.py.
py::Ref gather(PyObject* dataset, PyObject* indices, bool as_arrays, PyObject* describe);

}  // namespace shmloader
