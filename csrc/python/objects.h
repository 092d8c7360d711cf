// Between Python objects and leaves of every kind: collect, pack and rebuild.
#pragma once

#include "cpython/pyapi.h"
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
};

// These pack the leaves that `collector` gathered, then the pickle, and leave the collector empty.
Packed pack_into_ring(PyObject* collector, RingWriter& ring);
// A self-contained bytes object: the bare pickle if there is no leaf, and else a message.
py::Ref pack_into_bytes(PyObject* collector);

// The bytes of the plain tensors and arrays in a batch's built-in containers.
py::Ref count_bytes(PyObject* batch);

// Unpickles a message's last leaf, with the others in their places.
py::Ref decode(Unpacked&& unpacked);
// The same for a result of pack_into_bytes. Nothing in the object refers to `bytes`.
py::Ref decode_bytes(std::string_view bytes);
// What the pickle calls for each leaf.
py::Ref leaf_at(PyObject* position);

}  // namespace shmloader::objects
