// Between Python objects and leaves of every kind: collect, pack, rebuild and stack.
#pragma once

#include "python/pyapi.h"
// Python.h comes first.
#include <string>

#include "wire/parcel.h"

namespace shmloader::objects {

// Takes the Python objects that this file calls; see shmloader/_transport/codec.py.
void bind(PyObject* arguments);

// `Collector` is a pickler's file and its reducer_override, and gathers the pickle and its leaves.
void add_collector_class(PyObject* module);

struct Packed {
  std::string message;
  bool overflowed;
  bool sent_in_place;
};

// These pack the leaves that `collector` gathered, then the pickle, and leave the collector empty.
Packed pack_into_ring(PyObject* collector, RingWriter& ring);
// A self-contained bytes object: the bare pickle if there is no leaf, and else a message.
py::Ref pack_into_bytes(PyObject* collector);

// Unpickles a message's last leaf, with the others in their places.
py::Ref decode(const Unpacked& unpacked);
// What the pickle calls for each of those.
py::Ref leaf_at(PyObject* position);

// Stacks contiguous samples of one shape and dtype into a new leaf; None for any other samples.
// Tensors give a tensor, and arrays give a tensor or an array.
py::Ref stack(PyObject* samples, bool arrays_stay_arrays);

}  // namespace shmloader::objects
