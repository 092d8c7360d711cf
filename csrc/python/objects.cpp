#include "python/objects.h"

#include <algorithm>
#include <unordered_map>

#include "cpython/leaf_memory.h"
#include "memory/copy.h"
#include "python/arrays.h"
#include "torch/tensors.h"

namespace shmloader::objects {
namespace {

// Set once by bind, and never freed.
struct {
  PyObject *leaf_at, *loads, *reduce_unusual, *registered, *definitions, *user_dict;
} python;

// The list of leaves that this thread is unpickling.
thread_local PyObject* decoding = nullptr;

// A persistent_id would be asked about every number and string. reducer_override is not.
struct Collector {
  explicit Collector(PyObject* arguments) {
    PyObject* function;
    py::parse(arguments, "ppO", &takes_tensors, &takes_arrays, &function);
    if (takes_arrays && function != Py_None) reduce_permuted = py::Ref::borrow(function);
  }

  py::Ref reduce(PyObject* object) {
    if (takes_tensors && tensors::is_plain(object)) return take(Leaf::kTensor, object);
    if (reduce_permuted.get() && arrays::is_strided(object)) {
      py::Ref reduced(PyObject_CallFunctionObjArgs(reduce_permuted.get(), object, nullptr));
      if (reduced.get() != Py_NotImplemented) return reduced;
    }
    if (takes_arrays && arrays::is_plain(object)) return take(Leaf::kArray, object);
    const bool is_unusual =
        tensors::is_tensor(object) || arrays::is_array(object) ||
        PyDict_GetItem(python.registered, reinterpret_cast<PyObject*>(Py_TYPE(object))) ||
        (PyDict_Size(python.definitions) != 0 && PyCallable_Check(object));
    if (!is_unusual) return py::Ref::borrow(Py_NotImplemented);
    return py::Ref(PyObject_CallFunctionObjArgs(python.reduce_unusual, object, nullptr));
  }

  py::Ref take(Leaf::Kind kind, PyObject* object) {
    found.emplace_back(kind, py::Ref::borrow(object));
    const py::Ref position(PyLong_FromSize_t(found.size() - 1));
    return py::Ref(PyTuple_Pack(2, python.leaf_at, py::Ref(PyTuple_Pack(1, position.get())).get()));
  }

  // The pickler passes a large bytes object on as it is.
  py::Ref write(PyObject* piece) {
    pieces.emplace_back(PyBytes_FromObject(piece));
    return py::none();
  }

  int takes_tensors, takes_arrays;
  py::Ref reduce_permuted;
  std::vector<std::pair<Leaf::Kind, py::Ref>> found;
  std::vector<py::Ref> pieces;  // Of the pickle.
};

// Takes all that a collector has as leaves, of which the pickle is the last, and keeps them alive.
struct Collected {
  explicit Collected(Collector& collector)
      : found(std::exchange(collector.found, {})), owners(found.size()) {
    const py::Ref list(PyList_New(0));
    for (const auto& [kind, object] : found) {
      if (kind == Leaf::kTensor) py::check(PyList_Append(list.get(), object.get()));
    }
    std::vector<tensors::Inspected> inspected = tensors::inspect(list.get());
    leaves.reserve(found.size() + 1);
    auto next_tensor = inspected.begin();
    for (const auto& [kind, object] : found) {
      if (kind == Leaf::kTensor) {
        owners[leaves.size()] = std::move(next_tensor->owner);
        leaves.push_back(std::move(next_tensor++->leaf));
      } else {
        leaves.push_back(arrays::describe(object.get()));
      }
    }
    if (any_tensors_interleave(
            leaves)) {  // Otherwise storages, which are slow to get, do not matter.
      for (size_t i = 0; i < leaves.size(); ++i) {
        if (leaves[i].kind == Leaf::kTensor)
          leaves[i].storage = tensors::storage_id(found[i].second.get());
      }
    }
    join(std::exchange(collector.pieces, {}));
  }

  // Where they go into a ring, that is their only copy.
  void join(const std::vector<py::Ref>& pieces) {
    int64_t size = 0;
    for (const py::Ref& piece : pieces) size += PyBytes_Size(piece.get());
    pickle = allocate_leaf(static_cast<uint64_t>(size));
    char* to = pickle->data();
    for (const py::Ref& piece : pieces) {
      const std::string_view part = py::view_of(piece.get());
      copy_bytes(to, part.data(), part.size(), static_cast<size_t>(size));
      to += part.size();
    }
    leaves.push_back({Leaf::kBytes, 0, 1, pickle->data(), {size}, {1}});
  }

  void drop(size_t leaf) {
    if (leaf == found.size()) {
      pickle = LeaseRef();
    } else {
      owners[leaf].reset();
      found[leaf].second = py::Ref();
    }
  }

  std::vector<std::pair<Leaf::Kind, py::Ref>> found;
  std::vector<std::shared_ptr<void>> owners;
  LeaseRef pickle;
  std::vector<Leaf> leaves;
};

uint64_t bytes_in(PyObject* value, int depth) {
  if (arrays::is_array(value)) return arrays::byte_count(value);
  if (tensors::is_tensor(value)) return tensors::byte_count(value);
  uint64_t total = 0;
  if (depth == 0) return total;
  if (PyDict_Check(value)) {
    const py::Ref children(PyDict_Values(value));
    for (Py_ssize_t i = 0; i < Py_SIZE(children.get()); ++i) {
      total += bytes_in(PyList_GetItem(children.get(), i), depth - 1);
    }
  } else if (PyList_Check(value) || PyTuple_Check(value)) {
    for (Py_ssize_t i = 0; i < Py_SIZE(value); ++i) {
      const py::Ref child = py::item_of(value, i);
      // A long column of numbers or strings is not worth reading to its end.
      if (i == 16 && total == 0) break;
      total += bytes_in(child.get(), depth - 1);
    }
  } else if (PyType_IsSubtype(Py_TYPE(value), reinterpret_cast<PyTypeObject*>(python.user_dict))) {
    const py::Ref attributes(PyDict_Copy(py::Ref(PyObject_GenericGetDict(value, nullptr)).get()));
    if (PyObject* data = PyDict_GetItemString(attributes.get(), "data"))
      total = bytes_in(data, depth - 1);
  }
  return total;
}

}  // namespace

py::Ref count_bytes(PyObject* batch) {
  return py::Ref(PyLong_FromUnsignedLongLong(bytes_in(batch, 4)));
}

void bind(PyObject* arguments) {
  py::parse(arguments, "OOOO!O!O", &python.leaf_at, &python.loads, &python.reduce_unusual,
            &PyDict_Type, &python.registered, &PyDict_Type, &python.definitions, &python.user_dict);
  Py_INCREF(arguments);
}

void add_collector_class(PyObject* module) {
  using Class = py::Class<Collector>;
  static PyMethodDef methods[] = {Class::method<&Collector::reduce, METH_O>("reduce"),
                                  Class::method<&Collector::write, METH_O>("write"),
                                  {}};
  Class::add_to(module, "shmloader._C.Collector", methods);
}

Packed pack_into_ring(PyObject* collector, RingWriter& ring) {
  Collected collected(py::Class<Collector>::of(collector));
  Packer packer(collected.leaves, &ring);
  for (size_t i = 0; i < collected.leaves.size(); ++i) {
    if (packer.holds(i)) collected.drop(i);
  }
  std::vector<std::string_view> places;
  for (const Leaf& leaf : collected.leaves) places.emplace_back(leaf.data, leaf.byte_count());
  loans::note_sent(std::move(places));
  std::string message;
  py::without_gil([&] { message = packer.pack(); });
  return {std::move(message), packer.overflowed()};
}

py::Ref pack_into_bytes(PyObject* object) {
  Collector& collector = py::Class<Collector>::of(object);
  if (collector.found.empty() && collector.pieces.size() == 1)
    return std::move(collector.pieces[0]);
  const Collected collected(collector);
  Packer packer(collected.leaves, nullptr);
  py::Ref message(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(packer.reserve())));
  packer.write(PyBytes_AsString(message.get()));
  return message;
}

py::Ref decode_bytes(std::string_view bytes) {
  if (bytes.at(0) == '\0') return decode(Unpacked(bytes, nullptr, 0));
  return py::Ref(PyObject_CallFunctionObjArgs(python.loads, py::memory_view(bytes).get(), nullptr));
}

py::Ref leaf_at(PyObject* position) {
  if (decoding == nullptr) throw std::runtime_error("only shmloader can read this pickle");
  return py::Ref(PyObject_GetItem(decoding, position));
}

py::Ref decode(Unpacked&& unpacked) {
  std::vector<Leaf>& leaves = unpacked.leaves;
  const auto storage_of = [&](size_t i) -> const Unpacked::Storage& {
    return unpacked.storages[unpacked.placements[i].block];
  };

  // One call makes every tensor, and then a base for each storage that several share.
  std::vector<tensors::Blueprint> blueprints;
  blueprints.reserve(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (leaves[i].kind == Leaf::kTensor) blueprints.push_back({&leaves[i], storage_of(i).lease});
  }
  std::unordered_map<const Unpacked::Storage*, std::pair<Leaf, Py_ssize_t>> bases;
  for (const Unpacked::Storage& storage : unpacked.storages) {
    if (storage.leaf_count < 2) continue;
    auto& [leaf, position] = bases[&storage];
    leaf = tensors::byte_leaf(storage.lease->data(), storage.size);
    position = static_cast<Py_ssize_t>(blueprints.size());
    blueprints.push_back({&leaf, storage.lease});
  }
  const py::Ref made = tensors::make(blueprints);

  py::Ref list(PyList_New(static_cast<Py_ssize_t>(leaves.size())));
  Py_ssize_t next_tensor = 0;
  for (size_t i = 0; i < leaves.size(); ++i) {
    const Unpacked::Storage& storage = storage_of(i);
    py::Ref object;
    if (leaves[i].kind == Leaf::kTensor) {
      object = py::Ref::borrow(PyList_GetItem(made.get(), next_tensor++));
      if (storage.leaf_count > 1) {
        tensors::share_storage(object.get(), leaves[i],
                               PyList_GetItem(made.get(), bases[&storage].second),
                               unpacked.placements[i].offset);
      }
    } else if (leaves[i].kind == Leaf::kArray) {
      object = arrays::make(leaves[i], storage.lease);
    } else {
      object = py::memory_view({leaves[i].data, storage.size});
    }
    PyList_SetItem(list.get(), static_cast<Py_ssize_t>(i), object.release());
  }
  const Scoped scope(decoding, list.get());
  PyObject* pickle = PyList_GetItem(list.get(), static_cast<Py_ssize_t>(leaves.size()) - 1);
  return py::Ref(PyObject_CallFunctionObjArgs(python.loads, pickle, nullptr));
}

}  // namespace shmloader::objects
