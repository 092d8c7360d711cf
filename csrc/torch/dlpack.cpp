// The hand-off for a torch without the stable ABI. A tensor over a lease is made through DLPack.
// A tensor is read through its Python attributes, because torch's DLPack export changes the strides
// of dimensions of size one, refuses many dtypes, and does not give the size of the storage.
#include "torch/handoff.h"
// Python.h comes first.
#include "torch/c_api.h"

namespace shmloader::tensors {
namespace {

// DLPack's DLManagedTensor, followed by what it refers to.
struct Managed {
  void* data;
  int32_t device_type, device_index, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
  void* context;
  void (*deleter)(Managed*);

  LeaseRef lease;
  Dims sizes_and_strides;
};
constexpr int32_t kCpu = 1;
constexpr int kUnsignedCode = 1;

struct Dtype {
  PyObject* object;
  long long number, item_size;
  int code;            // Negative if DLPack cannot name it.
  PyObject* keywords;  // For torch.empty.
};

// Set once, and never freed.
struct {
  PyObject *from_dlpack, *empty, *dtype, *shape, *stride, *storage_offset, *data_ptr, *nbytes;
  std::vector<Dtype>* dtypes;
} python;

// torch's own loops run on OpenMP. These are null in a build that does without.
int (*thread_count)();
void (*run_team)(void (*work)(void*), void* context, unsigned threads, unsigned flags);
int (*place_in_team)();
int (*team_size)();

template <class Value>
const Dtype& dtype_with(Value Dtype::* field, Value value) {
  for (const Dtype& dtype : *python.dtypes) {
    if (dtype.*field == value) return dtype;
  }
  throw std::runtime_error("shmloader does not know a tensor's dtype");
}

int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw py::Error{};
  return value;
}

Dims dims_of(const py::Ref& tuple) {
  Dims dims(static_cast<size_t>(Py_SIZE(tuple.get())));
  Py_ssize_t d = 0;
  for (int64_t& dim : dims) dim = integer(PyTuple_GetItem(tuple.get(), d++));
  return dims;
}

char* data_of(PyObject* tensor) {
  return reinterpret_cast<char*>(integer(py::call_method(tensor, python.data_ptr).get()));
}

Leaf describe(PyObject* tensor) {
  const Dtype& dtype =
      dtype_with(&Dtype::object, py::Ref(PyObject_GetAttr(tensor, python.dtype)).get());
  Leaf leaf{Leaf::kTensor,
            dtype.number,
            dtype.item_size,
            data_of(tensor),
            dims_of(py::Ref(PyObject_GetAttr(tensor, python.shape))),
            dims_of(py::call_method(tensor, python.stride))};
  finish_describing(leaf, integer(py::call_method(tensor, python.storage_offset).get()),
                    integer(py::call_method(storage_of(tensor).get(), python.nbytes).get()));
  return leaf;
}

std::vector<Inspected> inspect_all(PyObject* sequence) {
  std::vector<Inspected> found(static_cast<size_t>(PySequence_Size(sequence)));
  Py_ssize_t i = 0;
  for (Inspected& each : found) {
    each.leaf = describe(py::Ref(PySequence_GetItem(sequence, i++)).get());
  }
  return found;
}

py::Ref empty(const Dims& sizes, const Dtype& dtype) {
  const py::Ref arguments(PyTuple_Pack(1, tuple_of(sizes).get()));
  return py::Ref(PyObject_Call(python.empty, arguments.get(), dtype.keywords));
}

py::Ref through_dlpack(const Leaf& leaf, int code, const LeaseRef& lease) {
  const size_t rank = leaf.sizes.size();
  Dims dims(2 * rank);
  for (size_t d = 0; d < rank; ++d) {
    dims[d] = leaf.sizes[d];
    dims[rank + d] = leaf.strides[d] / leaf.item_size;
  }
  std::unique_ptr<Managed> managed(
      new Managed{leaf.data, kCpu, 0, static_cast<int32_t>(rank), static_cast<uint8_t>(code),
                  static_cast<uint8_t>(8 * leaf.item_size), 1, dims.data(), dims.data() + rank, 0,
                  nullptr, [](Managed* self) { delete self; }, lease, std::move(dims)});
  const py::Ref capsule(PyCapsule_New(managed.get(), "dltensor", nullptr));
  managed.release();  // Even a call that fails may have run the deleter.
  return py::Ref(PyObject_CallFunctionObjArgs(python.from_dlpack, capsule.get(), nullptr));
}

// From a tensor's first byte to its last.
uint64_t storage_bytes(const Leaf& leaf) {
  int64_t bytes = leaf.item_size;
  for (size_t d = 0; d < leaf.sizes.size(); ++d) bytes += (leaf.sizes[d] - 1) * leaf.strides[d];
  return leaf.element_count() > 0 ? static_cast<uint64_t>(bytes) : 0;
}

py::Ref make_one(Leaf& leaf, const LeaseRef& lease) {
  const Dtype& dtype = dtype_with(&Dtype::number, static_cast<long long>(leaf.dtype));
  if (!lease) {
    py::Ref tensor = empty(leaf.sizes, dtype);
    leaf.data = data_of(tensor.get());
    return tensor;
  }
  if (dtype.code >= 0) return through_dlpack(leaf, dtype.code, lease);
  const py::Ref bytes =
      through_dlpack(byte_leaf(leaf.data, storage_bytes(leaf)), kUnsignedCode, lease);
  py::Ref tensor = empty({0}, dtype);
  share_storage(tensor.get(), leaf, bytes.get(), 0);
  return tensor;
}

py::Ref make_all(const std::vector<Blueprint>& blueprints) {
  py::Ref made(PyList_New(0));
  for (const auto& [leaf, lease] : blueprints) {
    py::check(PyList_Append(made.get(), make_one(*leaf, lease).get()));
  }
  return made;
}

void on_torchs_threads(int64_t count, const Loop& body) {
  const bool has_team = thread_count && run_team && place_in_team && team_size;
  if (!has_team || count < 2 || thread_count() < 2) return body(0, count);
  auto do_share = [&] {
    const int64_t place = place_in_team(), size = team_size();
    body(count * place / size, count * (place + 1) / size);
  };
  run_team([](void* work) { (*static_cast<decltype(do_share)*>(work))(); }, &do_share, 0, 0);
}

template <class Function>
void look_up(Function*& pointer, const char* name) {
  pointer = reinterpret_cast<Function*>(libtorch::find(name));
}

}  // namespace

Handoff dlpack_handoff(PyObject* arguments) {
  PyObject *cpu, *dtypes;
  py::parse(arguments, "OOOO!", &python.from_dlpack, &python.empty, &cpu, &PyList_Type, &dtypes);
  Py_INCREF(arguments);
  python.dtypes = new std::vector<Dtype>(static_cast<size_t>(PyList_Size(dtypes)));
  Py_ssize_t i = 0;
  for (Dtype& dtype : *python.dtypes) {
    py::parse(PyList_GetItem(dtypes, i++), "OLLi", &dtype.object, &dtype.number, &dtype.item_size,
              &dtype.code);
    dtype.keywords =
        py::Ref(Py_BuildValue("{OOOO}", py::name("dtype"), dtype.object, py::name("device"), cpu))
            .release();
  }
  python.dtype = py::name("dtype");
  python.shape = py::name("shape");
  python.stride = py::name("stride");
  python.storage_offset = py::name("storage_offset");
  python.data_ptr = py::name("data_ptr");
  python.nbytes = py::name("nbytes");
  // at::get_num_threads(), which also gives OpenMP the count for a thread that is new to torch.
  look_up(thread_count, "_ZN2at15get_num_threadsEv");
  look_up(run_team, "GOMP_parallel");
  look_up(place_in_team, "omp_get_thread_num");
  look_up(team_size, "omp_get_num_threads");
  return {inspect_all, make_all, on_torchs_threads, false};
}

}  // namespace shmloader::tensors
