// The part of tensors.h that has two routes, and what both of them use.
#pragma once

#include "torch/tensors.h"

namespace shmloader::tensors {

struct Handoff {
  std::vector<Inspected> (*inspect)(PyObject* sequence);
  // As `tensors::make`, but only a deleter need hold the lease.
  py::Ref (*make)(const std::vector<Blueprint>& blueprints);
  void (*in_parallel)(int64_t count, const Loop& body);
  // Whether `inspect` resolves lazy bits, and refuses other layouts and devices.
  bool vets_tensors;
};

// For torch 2.11 and later. It defines the operators shmloader::inspect and shmloader::make, and
// gets a callable for each from `find_operator(name)`.
Handoff stable_abi_handoff(PyObject* find_operator);
// For any torch. shmloader/_base/extension_api.pyi documents the arguments.
Handoff dlpack_handoff(PyObject* arguments);

// Takes a leaf whose strides count elements, and makes them count bytes. Throws unless the leaf,
// which starts `offset` elements into its storage, lies within it.
void finish_describing(Leaf& leaf, int64_t offset, int64_t storage_bytes);
Dims element_strides(const Leaf& leaf);
py::Ref storage_of(PyObject* tensor);

}  // namespace shmloader::tensors
