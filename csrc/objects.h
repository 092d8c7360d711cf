// Between Python objects and leaves of every kind: collect, pack, rebuild and stack.
#pragma once

#include "pyapi.h"
// Python.h comes first.
#include <string>

#include "parcel.h"

namespace shmloader::objects {

// `Collector` gathers a pickle's leaves, as its persistent_id.
void add_collector_class(PyObject* module);

struct Packed {
  std::string message;
  bool overflowed;
  bool sent_in_place;
};

// Packs what `collector` gathered, then the pickle itself, and leaves the collector empty.
Packed pack(PyObject* collector, PyObject* skeleton, RingWriter* ring);
// The list of a message's leaves; the last is its pickle.
py::Ref rebuild(const Unpacked& unpacked);

// Stacks contiguous samples of one shape and dtype into a new leaf; None for any other samples.
// Tensors give a tensor, and arrays give a tensor or an array.
py::Ref stack(PyObject* samples, bool arrays_stay_arrays);

}  // namespace shmloader::objects
