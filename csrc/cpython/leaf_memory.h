// A lease as a Python object.
#pragma once

#include "cpython/pyapi.h"
// Python.h comes first.
#include <memory>

#include "ipc/loans.h"
#include "memory/lease.h"

namespace shmloader {

// `Memory` objects hold a lease and offer it as a writable buffer.
void add_memory_class(PyObject* module);
py::Ref memory_object(LeaseRef lease);

}  // namespace shmloader
