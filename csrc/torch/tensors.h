// The torch extension proper: tensors to leaves and back, by one of the routes in handoff.h.
#pragma once

#include "cpython/pyapi.h"
// Python.h comes first.
#include <functional>
#include <memory>
#include <vector>

#include "memory/lease.h"
#include "wire/layout.h"

namespace shmloader::tensors {

// Takes the Python objects that this file calls; see shmloader/_base/extension.py.
void bind(PyObject* arguments);
// One of these follows, and chooses the route.
void use_stable_abi(PyObject* find_operator);
void use_dlpack(PyObject* arguments);

// Of the class torch.Tensor, or a subclass.
bool is_tensor(PyObject* object);
// Of exactly the class torch.Tensor, and needing no gradient.
bool is_bare(PyObject* object);
// Bare, and fully described by its dtype, sizes, strides and bytes in CPU memory.
bool is_plain(PyObject* object);

// Zero for a subclass, and for a tensor whose size torch does not give.
uint64_t byte_count(PyObject* tensor);

struct Inspected {
  Leaf leaf;
  std::shared_ptr<void> owner;  // With the tensor itself, keeps leaf.data valid.
};

// Whether `inspect` will either describe this tuple's items exactly or throw.
bool can_inspect(PyObject* tuple);
// Describes a list or tuple of plain tensors, or a tuple that `can_inspect` accepts.
std::vector<Inspected> inspect(PyObject* sequence);

struct Blueprint {
  Leaf* leaf;
  LeaseRef
      lease;  // Without one, `leaf` must be contiguous, and gets the address of an ordinary tensor.
};

// A list of new tensors, each with a storage of its own that holds the lease.
py::Ref make(const std::vector<Blueprint>& blueprints);
// Makes `tensor`, which looks like `leaf`, a view at byte `offset` of the storage of `base`.
void share_storage(PyObject* tensor, const Leaf& leaf, PyObject* base, uint64_t offset);

// A new tensor that looks like `leaf`, from the start of torch's `storage`.
py::Ref over_storage(const Leaf& leaf, PyObject* storage);
py::Ref tuple_of(const Dims& dims);

using Loop = std::function<void(int64_t first, int64_t end)>;
// Calls `body` for parts of the range from 0 to `count`, on torch's threads. Needs no GIL.
void in_parallel(int64_t count, const Loop& body);

// A uint8 tensor of `size` bytes at `data`.
Leaf byte_leaf(char* data, uint64_t size);
// torch's number for a NumPy kind ('b', 'i', 'u', 'f', 'c') and size, or -1.
int64_t dtype_for(char kind, int64_t item_size);

// Equal for tensors of one storage, while they live.
uintptr_t storage_id(PyObject* tensor);

}  // namespace shmloader::tensors
