// NumPy arrays to leaves and back, and NumPy's allocator.
#pragma once

#include "python/pyapi.h"
// Python.h comes first.
#include "memory/lease.h"
#include "wire/layout.h"

namespace shmloader::arrays {

void import_numpy();

// Of exactly the class ndarray.
bool is_array(PyObject* object);
// Of exactly the class ndarray, with a built-in number type in the machine's byte order.
bool is_plain(PyObject* object);
Leaf describe(PyObject* array);
// 'b', 'i', 'u', 'f' or 'c'.
char kind_of(PyObject* array);
py::Ref make(const Leaf& leaf, LeaseRef lease);

// Returns function(argument). While it runs, this thread's large new arrays are allocated in the
// worker's ring, so that those in the result need no copy.
py::Ref call_allocating_in_ring(PyObject* function, PyObject* argument);
// A batch that took nothing from where NumPy put it suspends the above for a while. Its arrays were
// temporaries, and those are faster on the heap, which reuses one block that is in the cache.
void note_batch(bool sent_in_place);

}  // namespace shmloader::arrays
