// The torch extension proper: tensors to leaves and back, through LibTorch's stable ABI.
#pragma once

#include "python/pyapi.h"
// Python.h comes first.
#include <functional>
#include <memory>
#include <vector>

#include "memory/lease.h"
#include "wire/layout.h"

namespace shmloader::tensors {

// Takes the Python objects that this file calls; see shmloader/_base/extension.py.
void bind(PyObject* arguments);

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
  std::shared_ptr<void> owner;  // Keeps leaf.data valid.
};

// Describes a list or tuple of tensors in one call. Throws unless all are dense and on the CPU.
std::vector<Inspected> inspect(PyObject* sequence);

struct Blueprint {
  Leaf* leaf;
  LeaseRef lease;  // Without one, the tensor is an ordinary one, and `leaf` gets its address.
};

// A list of new tensors, each with a storage of its own that holds the lease.
py::Ref make(const std::vector<Blueprint>& blueprints);
// Makes `tensor`, which looks like `leaf`, a view at byte `offset` of the storage of `base`.
void share_storage(PyObject* tensor, const Leaf& leaf, PyObject* base, uint64_t offset);

// Calls `body` for parts of the range from 0 to `count`, on torch's threads. Needs no GIL.
void in_parallel(int64_t count, const std::function<void(int64_t, int64_t)>& body);

// A uint8 tensor of `size` bytes at `data`.
Leaf byte_leaf(char* data, uint64_t size);
// torch's number for a NumPy kind ('b', 'i', 'u', 'f', 'c') and size, or -1.
int64_t dtype_for(char kind, int64_t item_size);

// Equal for tensors of one storage, while they live.
uintptr_t storage_id(PyObject* tensor);

}  // namespace shmloader::tensors
