// The hand-off through LibTorch's stable ABI, which takes one call for all the tensors of a batch.
#include "torch/handoff.h"
// Python.h comes first.
#include <string>

#include "torch/c_api.h"

namespace shmloader::tensors {
namespace {

using namespace libtorch;
using Tensor = AtenTensorOpaque*;
using StackValue = uint64_t;

constexpr uint64_t kAbiVersion = 0x020B000000000000;  // 2.11

// Set once, and never freed.
PyObject *inspect_op, *make_op;

// The stable ABI reaches tensors only inside an operator, so each of ours is called from here and
// finds the rest of its input and output in these. They are null outside such a call.
thread_local std::vector<Inspected>* inspected = nullptr;
thread_local const std::vector<Blueprint>* to_make = nullptr;

void ok(int32_t status) {
  if (status != 0) throw std::runtime_error("torch refused a shmloader tensor");
}

template <class Handle>
Handle handle_in(StackValue value) {
  return reinterpret_cast<Handle>(static_cast<uintptr_t>(value));
}

StackValue value_of(void* handle) { return reinterpret_cast<uintptr_t>(handle); }

Leaf describe(Tensor tensor) {
  int32_t dtype;
  int64_t rank, *sizes, *strides;
  const void* data;
  ok(aoti_torch_get_dtype(tensor, &dtype));
  ok(aoti_torch_get_dim(tensor, &rank));
  ok(aoti_torch_get_sizes(tensor, &sizes));
  ok(aoti_torch_get_strides(tensor, &strides));
  ok(torch_get_const_data_ptr(tensor, &data));
  Leaf leaf{Leaf::kTensor,
            dtype,
            static_cast<int64_t>(aoti_torch_dtype_element_size(dtype)),
            static_cast<char*>(const_cast<void*>(data)),
            Dims(sizes, sizes + rank),
            Dims(strides, strides + rank)};
  int64_t storage_bytes, offset;
  ok(aoti_torch_get_storage_size(tensor, &storage_bytes));
  ok(aoti_torch_get_storage_offset(tensor, &offset));
  finish_describing(leaf, offset, storage_bytes);
  return leaf;
}

// inspect(Tensor[] tensors) -> (). A kernel owns the list and the handles in it.
void inspect_kernel(StackValue* stack, uint64_t, uint64_t) {
  const auto list = handle_in<StableListOpaque*>(stack[0]);
  size_t count;
  ok(torch_list_size(list, &count));
  std::vector<Inspected> found(count);
  for (size_t i = 0; i < count; ++i) {
    StackValue item;
    ok(torch_list_get_item(list, i, &item));
    found[i].owner.reset(handle_in<Tensor>(item), aoti_torch_delete_tensor_object);
  }
  ok(torch_delete_list(list));
  if (inspected == nullptr) throw std::runtime_error("shmloader::inspect is private");
  for (Inspected& each : found) {
    each.leaf = describe(static_cast<Tensor>(each.owner.get()));
  }
  *inspected = std::move(found);
}

Tensor over_lease(const Leaf& leaf, const LeaseRef& lease) {
  Tensor tensor;
  ok(torch_from_blob(
      leaf.data, static_cast<int64_t>(leaf.sizes.size()), leaf.sizes.data(),
      element_strides(leaf).data(), 0, static_cast<int32_t>(leaf.dtype),
      aoti_torch_device_type_cpu(), -1, &tensor, aoti_torch_layout_strided(), nullptr, 0,
      [](void*, void* held) { static_cast<Lease*>(held)->release(); }, LeaseRef(lease).leak()));
  return tensor;
}

Tensor allocated(Leaf& leaf) {
  Tensor tensor;
  if (aoti_torch_empty_strided(static_cast<int64_t>(leaf.sizes.size()), leaf.sizes.data(),
                               element_strides(leaf).data(), static_cast<int32_t>(leaf.dtype),
                               aoti_torch_device_type_cpu(), -1, &tensor) != 0) {
    // In torch's words, by which programs know that they should try a smaller batch.
    throw std::runtime_error("DefaultCPUAllocator: can't allocate memory: you tried to allocate " +
                             std::to_string(leaf.byte_count()) + " bytes.");
  }
  ok(aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&leaf.data)));
  return tensor;
}

// make() -> Tensor[]
void make_kernel(StackValue* stack, uint64_t, uint64_t) {
  if (to_make == nullptr) throw std::runtime_error("shmloader::make is private");
  // Until the list has them all, an error frees those that were made.
  std::vector<std::unique_ptr<AtenTensorOpaque, int32_t (*)(Tensor)>> made;
  made.reserve(to_make->size());
  for (const auto& [leaf, lease] : *to_make) {
    made.emplace_back(lease ? over_lease(*leaf, lease) : allocated(*leaf),
                      aoti_torch_delete_tensor_object);
  }
  StableListOpaque* list;
  ok(torch_new_list_reserve_size(made.size(), &list));
  for (auto& tensor : made) ok(torch_list_push_back(list, value_of(tensor.release())));
  stack[0] = value_of(list);
}

void define(TorchLibraryOpaque* definitions, const char* name, const char* signature,
            const char* dispatch_key, void (*kernel)(StackValue*, uint64_t, uint64_t)) {
  TorchLibraryOpaque* kernels;
  ok(aoti_torch_library_def(definitions, (std::string(name) + signature).c_str()));
  ok(aoti_torch_library_init_impl("shmloader", dispatch_key, __FILE__, __LINE__, &kernels));
  ok(torch_library_impl(kernels, name, kernel, kAbiVersion));
}

std::vector<Inspected> inspect_all(PyObject* sequence) {
  std::vector<Inspected> found;
  const Py_ssize_t count = PySequence_Size(sequence);
  const Scoped scope(inspected, &found);
  py::Ref(PyObject_CallFunctionObjArgs(inspect_op, sequence, nullptr));
  if (found.size() != static_cast<size_t>(count)) {
    throw std::runtime_error("a torch dispatch mode kept shmloader from reading tensors");
  }
  return found;
}

py::Ref make_all(const std::vector<Blueprint>& blueprints) {
  const Scoped scope(to_make, &blueprints);
  return py::Ref(PyObject_CallNoArgs(make_op));
}

void on_torchs_threads(int64_t count, const Loop& body) {
  ok(torch_parallel_for(
      0, count, 1,
      [](int64_t first, int64_t end, void* context) { (*static_cast<Loop*>(context))(first, end); },
      const_cast<Loop*>(&body)));
}

}  // namespace

Handoff stable_abi_handoff(PyObject* find_operator) {
  if (make_op == nullptr) {  // A process can define an operator only once.
    load_stable_abi();
    TorchLibraryOpaque* definitions;
    ok(aoti_torch_library_init_def("shmloader", __FILE__, __LINE__, &definitions));
    define(definitions, "inspect", "(Tensor[] tensors) -> ()", "CPU", inspect_kernel);
    define(definitions, "make", "() -> Tensor[]", "CompositeExplicitAutograd", make_kernel);
    inspect_op = py::Ref(PyObject_CallFunction(find_operator, "s", "inspect")).release();
    make_op = py::Ref(PyObject_CallFunction(find_operator, "s", "make")).release();
  }
  return {inspect_all, make_all, on_torchs_threads, true};
}

}  // namespace shmloader::tensors
