#include "torch/tensors.h"

#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/library.h>

#include "python/leaf_memory.h"

namespace shmloader::tensors {
namespace {

// Set once by bind, and never freed.
struct {
  PyObject *tensor_class, *strided, *inspect_op, *make_op;
  PyObject *requires_grad, *is_cpu, *layout, *is_nested, *is_quantized, *is_conj, *is_neg;
  PyObject *nbytes, *untyped_storage, *lease_attribute;
} python;

// The stable ABI reaches tensors only inside an operator, so each of ours is called from here and
// finds the rest of its input and output in these. They are null outside such a call.
thread_local std::vector<Inspected>* inspected = nullptr;
thread_local const std::vector<Blueprint>* to_make = nullptr;

void ok(AOTITorchError status) {
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("torch refused a shmloader tensor");
}

template <class Handle>
Handle handle_in(StableIValue value) {
  return reinterpret_cast<Handle>(static_cast<uintptr_t>(value));
}

StableIValue value_of(void* handle) { return reinterpret_cast<uintptr_t>(handle); }

Leaf describe(AtenTensorHandle tensor) {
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
  int64_t storage_bytes, last_element;
  ok(aoti_torch_get_storage_size(tensor, &storage_bytes));
  ok(aoti_torch_get_storage_offset(tensor, &last_element));
  for (int64_t d = 0; d < rank; ++d) last_element += (sizes[d] - 1) * strides[d];
  if (leaf.element_count() > 0 && (last_element + 1) * leaf.item_size > storage_bytes) {
    throw std::runtime_error("a tensor is larger than its storage, which has been shrunk or freed");
  }
  for (int64_t& stride : leaf.strides) stride *= leaf.item_size;
  return leaf;
}

// inspect(Tensor[] tensors) -> (). A kernel owns the list and the handles in it.
void inspect_kernel(StableIValue* stack, uint64_t, uint64_t) {
  const auto list = handle_in<StableListHandle>(stack[0]);
  size_t count;
  ok(torch_list_size(list, &count));
  std::vector<Inspected> found(count);
  for (size_t i = 0; i < count; ++i) {
    StableIValue item;
    ok(torch_list_get_item(list, i, &item));
    found[i].owner.reset(handle_in<AtenTensorHandle>(item), aoti_torch_delete_tensor_object);
  }
  ok(torch_delete_list(list));
  if (inspected == nullptr) throw std::runtime_error("shmloader::inspect is private");
  for (Inspected& each : found) {
    each.leaf = describe(static_cast<AtenTensorHandle>(each.owner.get()));
  }
  *inspected = std::move(found);
}

Dims element_strides(const Leaf& leaf) {
  Dims strides = leaf.strides;
  for (int64_t& stride : strides) stride /= leaf.item_size;
  return strides;
}

AtenTensorHandle over_lease(const Leaf& leaf, const LeaseRef& lease) {
  AtenTensorHandle tensor;
  ok(torch_from_blob(
      leaf.data, static_cast<int64_t>(leaf.sizes.size()), leaf.sizes.data(),
      element_strides(leaf).data(), 0, static_cast<int32_t>(leaf.dtype),
      aoti_torch_device_type_cpu(), -1, &tensor, aoti_torch_layout_strided(), nullptr, 0,
      [](void*, void* held) { static_cast<Lease*>(held)->release(); }, LeaseRef(lease).leak()));
  return tensor;
}

AtenTensorHandle allocated(Leaf& leaf) {
  AtenTensorHandle tensor;
  if (aoti_torch_empty_strided(static_cast<int64_t>(leaf.sizes.size()), leaf.sizes.data(),
                               element_strides(leaf).data(), static_cast<int32_t>(leaf.dtype),
                               aoti_torch_device_type_cpu(), -1, &tensor) != AOTI_TORCH_SUCCESS) {
    // In torch's words, by which programs know that they should try a smaller batch.
    throw std::runtime_error("DefaultCPUAllocator: can't allocate memory: you tried to allocate " +
                             std::to_string(leaf.byte_count()) + " bytes.");
  }
  ok(aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&leaf.data)));
  return tensor;
}

// make() -> Tensor[]
void make_kernel(StableIValue* stack, uint64_t, uint64_t) {
  if (to_make == nullptr) throw std::runtime_error("shmloader::make is private");
  // Until the list has them all, an error frees those that were made.
  std::vector<std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>> made;
  made.reserve(to_make->size());
  for (const auto& [leaf, lease] : *to_make) {
    made.emplace_back(lease ? over_lease(*leaf, lease) : allocated(*leaf),
                      aoti_torch_delete_tensor_object);
  }
  StableListHandle list;
  ok(torch_new_list_reserve_size(made.size(), &list));
  for (auto& tensor : made) ok(torch_list_push_back(list, value_of(tensor.release())));
  stack[0] = value_of(list);
}

bool attribute_is(PyObject* object, PyObject* name, PyObject* value) {
  return py::Ref(PyObject_GetAttr(object, name)).get() == value;
}

py::Ref call_method(PyObject* object, PyObject* name) {
  return py::Ref(PyObject_CallMethodObjArgs(object, name, nullptr));
}

py::Ref tuple_of(const Dims& dims) {
  py::Ref tuple(PyTuple_New(static_cast<Py_ssize_t>(dims.size())));
  Py_ssize_t d = 0;
  for (const int64_t dim : dims) {
    PyTuple_SetItem(tuple.get(), d++, py::Ref(PyLong_FromLongLong(dim)).release());
  }
  return tuple;
}

}  // namespace

STABLE_TORCH_LIBRARY(shmloader, library) {
  library.def("inspect(Tensor[] tensors) -> ()");
  library.def("make() -> Tensor[]");
}
STABLE_TORCH_LIBRARY_IMPL(shmloader, CPU, library) { library.impl("inspect", &inspect_kernel); }
STABLE_TORCH_LIBRARY_IMPL(shmloader, CompositeExplicitAutograd, library) {
  library.impl("make", &make_kernel);
}

void bind(PyObject* arguments) {
  py::parse(arguments, "OOOO", &python.tensor_class, &python.strided, &python.inspect_op,
            &python.make_op);
  Py_INCREF(arguments);
  const auto name = [](const char* text) {
    return py::Ref(PyUnicode_InternFromString(text)).release();
  };
  python.requires_grad = name("requires_grad");
  python.is_cpu = name("is_cpu");
  python.layout = name("layout");
  python.is_nested = name("is_nested");
  python.is_quantized = name("is_quantized");
  python.is_conj = name("is_conj");
  python.is_neg = name("is_neg");
  python.nbytes = name("nbytes");
  python.untyped_storage = name("untyped_storage");
  python.lease_attribute = name("_shmloader_memory");
}

bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(python.tensor_class));
}

bool is_bare(PyObject* object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == python.tensor_class &&
         attribute_is(object, python.requires_grad, Py_False);
}

bool is_plain(PyObject* object) {
  return is_bare(object) && attribute_is(object, python.is_cpu, Py_True) &&
         attribute_is(object, python.layout, python.strided) &&
         attribute_is(object, python.is_nested, Py_False) &&
         attribute_is(object, python.is_quantized, Py_False) &&
         call_method(object, python.is_conj).get() == Py_False &&
         call_method(object, python.is_neg).get() == Py_False;
}

uint64_t byte_count(PyObject* tensor) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(tensor)) != python.tensor_class) return 0;
  PyObject* size = PyObject_GetAttr(tensor, python.nbytes);
  if (size != nullptr && PyLong_Check(size)) return PyLong_AsSize_t(py::Ref(size).get());
  Py_XDECREF(size);
  PyErr_Clear();
  return 0;
}

std::vector<Inspected> inspect(PyObject* sequence) {
  std::vector<Inspected> found;
  const Py_ssize_t count = PySequence_Size(sequence);
  if (count == 0) return found;
  const Scoped scope(inspected, &found);
  py::Ref(PyObject_CallFunctionObjArgs(python.inspect_op, sequence, nullptr));
  if (found.size() != static_cast<size_t>(count)) {
    throw std::runtime_error("a torch dispatch mode kept shmloader from reading tensors");
  }
  return found;
}

uintptr_t storage_id(PyObject* tensor) {
  // torch keeps a storage's Python object for as long as the storage lives.
  return reinterpret_cast<uintptr_t>(call_method(tensor, python.untyped_storage).get());
}

py::Ref make(const std::vector<Blueprint>& blueprints) {
  if (blueprints.empty()) return py::Ref(PyList_New(0));
  const Scoped scope(to_make, &blueprints);
  py::Ref made(PyObject_CallNoArgs(python.make_op));
  // The deleter is not enough. share_memory_() gives a storage new memory and fires the deleter
  // while a .numpy() alias still reads the old, so the storage object holds the lease as well.
  Py_ssize_t i = 0;
  for (const Blueprint& blueprint : blueprints) {
    const py::Ref tensor = py::Ref::borrow(PyList_GetItem(made.get(), i++));
    if (!blueprint.lease) continue;
    py::check(PyObject_SetAttr(call_method(tensor.get(), python.untyped_storage).get(),
                               python.lease_attribute, memory_object(blueprint.lease).get()));
  }
  return made;
}

void share_storage(PyObject* tensor, const Leaf& leaf, PyObject* base, uint64_t offset) {
  py::Ref(PyObject_CallMethod(tensor, "set_", "OLOO",
                              call_method(base, python.untyped_storage).get(),
                              static_cast<long long>(offset) / leaf.item_size,
                              tuple_of(leaf.sizes).get(), tuple_of(element_strides(leaf)).get()));
}

void in_parallel(int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  using Body = const std::function<void(int64_t, int64_t)>;
  ok(torch_parallel_for(
      0, count, 1,
      [](int64_t first, int64_t end, void* context) { (*static_cast<Body*>(context))(first, end); },
      const_cast<std::function<void(int64_t, int64_t)>*>(&body)));
}

Leaf byte_leaf(char* data, uint64_t size) {
  return {Leaf::kTensor, aoti_torch_dtype_uint8(), 1, data, {static_cast<int64_t>(size)}, {1}};
}

int64_t dtype_for(char kind, int64_t item_size) {
  static const struct {
    char kind;
    int64_t item_size;
    int32_t dtype;
  } table[] = {
      {'f', 4, aoti_torch_dtype_float32()},     {'i', 8, aoti_torch_dtype_int64()},
      {'u', 1, aoti_torch_dtype_uint8()},       {'f', 8, aoti_torch_dtype_float64()},
      {'f', 2, aoti_torch_dtype_float16()},     {'i', 4, aoti_torch_dtype_int32()},
      {'i', 2, aoti_torch_dtype_int16()},       {'i', 1, aoti_torch_dtype_int8()},
      {'b', 1, aoti_torch_dtype_bool()},        {'u', 2, aoti_torch_dtype_uint16()},
      {'u', 4, aoti_torch_dtype_uint32()},      {'c', 8, aoti_torch_dtype_complex64()},
      {'c', 16, aoti_torch_dtype_complex128()},
  };
  for (const auto& row : table) {
    if (row.kind == kind && row.item_size == item_size) return row.dtype;
  }
  return -1;
}

}  // namespace shmloader::tensors
