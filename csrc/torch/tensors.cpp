#include "torch/tensors.h"

#include "cpython/leaf_memory.h"
#include "torch/c_api.h"
#include "torch/handoff.h"

namespace shmloader::tensors {
namespace {

using namespace libtorch;

// Set once by bind, and never freed.
struct {
  PyObject *tensor_class, *strided;
  PyObject *requires_grad, *is_cpu, *layout, *is_nested, *is_quantized, *is_conj, *is_neg;
  PyObject *nbytes, *untyped_storage, *lease_attribute;
} python;

Handoff handoff;

bool attribute_is(PyObject* object, PyObject* name, PyObject* value) {
  return py::Ref(PyObject_GetAttr(object, name)).get() == value;
}

void set_storage(PyObject* tensor, const Leaf& leaf, PyObject* storage, uint64_t offset) {
  py::Ref(PyObject_CallMethod(tensor, "set_", "OLOO", storage,
                              static_cast<long long>(offset) / leaf.item_size,
                              tuple_of(leaf.sizes).get(), tuple_of(element_strides(leaf)).get()));
}

}  // namespace

void bind(PyObject* arguments) {
  const char* library;
  py::parse(arguments, "yOO", &library, &python.tensor_class, &python.strided);
  Py_INCREF(arguments);
  libtorch::load(library);
  python.requires_grad = py::name("requires_grad");
  python.is_cpu = py::name("is_cpu");
  python.layout = py::name("layout");
  python.is_nested = py::name("is_nested");
  python.is_quantized = py::name("is_quantized");
  python.is_conj = py::name("is_conj");
  python.is_neg = py::name("is_neg");
  python.nbytes = py::name("nbytes");
  python.untyped_storage = py::name("untyped_storage");
  python.lease_attribute = py::name("_shmloader_memory");
}

void use_stable_abi(PyObject* find_operator) { handoff = stable_abi_handoff(find_operator); }
void use_dlpack(PyObject* arguments) { handoff = dlpack_handoff(arguments); }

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
         py::call_method(object, python.is_conj).get() == Py_False &&
         py::call_method(object, python.is_neg).get() == Py_False;
}

uint64_t byte_count(PyObject* tensor) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(tensor)) != python.tensor_class) return 0;
  PyObject* size = PyObject_GetAttr(tensor, python.nbytes);
  if (size != nullptr && PyLong_Check(size)) return PyLong_AsSize_t(py::Ref(size).get());
  Py_XDECREF(size);
  PyErr_Clear();
  return 0;
}

bool can_inspect(PyObject* tuple) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  for (Py_ssize_t i = 0; i < count; ++i) {
    const auto test = i > 0 && handoff.vets_tensors ? is_bare : is_plain;
    if (!test(PyTuple_GetItem(tuple, i))) return false;
  }
  return count > 0;
}

std::vector<Inspected> inspect(PyObject* sequence) {
  if (PySequence_Size(sequence) == 0) return {};
  return handoff.inspect(sequence);
}

void finish_describing(Leaf& leaf, int64_t offset, int64_t storage_bytes) {
  int64_t last_element = offset;
  for (size_t d = 0; d < leaf.sizes.size(); ++d) {
    last_element += (leaf.sizes[d] - 1) * leaf.strides[d];
    leaf.strides[d] *= leaf.item_size;
  }
  if (leaf.element_count() > 0 &&
      (leaf.data == nullptr || (last_element + 1) * leaf.item_size > storage_bytes)) {
    throw std::runtime_error("a tensor is larger than its storage, which has been shrunk or freed");
  }
}

Dims element_strides(const Leaf& leaf) {
  Dims strides = leaf.strides;
  for (int64_t& stride : strides) stride /= leaf.item_size;
  return strides;
}

py::Ref tuple_of(const Dims& dims) {
  py::Ref tuple(PyTuple_New(static_cast<Py_ssize_t>(dims.size())));
  Py_ssize_t d = 0;
  for (const int64_t dim : dims) {
    PyTuple_SetItem(tuple.get(), d++, py::Ref(PyLong_FromLongLong(dim)).release());
  }
  return tuple;
}

py::Ref storage_of(PyObject* tensor) { return py::call_method(tensor, python.untyped_storage); }

uintptr_t storage_id(PyObject* tensor) {
  // torch keeps a storage's Python object for as long as the storage lives.
  return reinterpret_cast<uintptr_t>(storage_of(tensor).get());
}

py::Ref make(const std::vector<Blueprint>& blueprints) {
  if (blueprints.empty()) return py::Ref(PyList_New(0));
  py::Ref made = handoff.make(blueprints);
  // The deleter is not enough. share_memory_() gives a storage new memory and fires the deleter
  // while a .numpy() alias still reads the old, so the storage object holds the lease as well.
  Py_ssize_t i = 0;
  for (const Blueprint& blueprint : blueprints) {
    const py::Ref tensor = py::Ref::borrow(PyList_GetItem(made.get(), i++));
    if (!blueprint.lease) continue;
    py::check(PyObject_SetAttr(storage_of(tensor.get()).get(), python.lease_attribute,
                               memory_object(blueprint.lease).get()));
  }
  return made;
}

void share_storage(PyObject* tensor, const Leaf& leaf, PyObject* base, uint64_t offset) {
  set_storage(tensor, leaf, storage_of(base).get(), offset);
}

py::Ref over_storage(const Leaf& leaf, PyObject* storage) {
  Leaf empty{Leaf::kTensor, leaf.dtype, leaf.item_size, nullptr, {0}, {leaf.item_size}};
  const py::Ref tensor = py::list_item(make({{&empty, {}}}).get(), 0);
  set_storage(tensor.get(), leaf, storage, 0);
  return py::Ref(PyObject_GetAttrString(tensor.get(), "data"));  // It counts no write in place.
}

void in_parallel(int64_t count, const Loop& body) { handoff.in_parallel(count, body); }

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
