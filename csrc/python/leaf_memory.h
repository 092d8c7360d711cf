// A lease as a Python object, and where new leaves get their memory.
#pragma once

#include "python/pyapi.h"
// Python.h comes first.
#include <memory>

#include "ipc/ring_writer.h"
#include "memory/lease.h"

namespace shmloader {

// `Memory` objects hold a lease and offer it as a writable buffer.
void add_memory_class(PyObject* module);
py::Ref memory_object(LeaseRef lease);

// The ring of this worker; null in any other process.
std::shared_ptr<RingWriter>& worker_ring();

// Memory for a new leaf: in the ring, if this is a worker and the leaf is large.
LeaseRef allocate_leaf(uint64_t size);

}  // namespace shmloader
