#include "objects.h"

#include <algorithm>
#include <unordered_map>

#include "arrays.h"
#include "copy.h"
#include "leaf_memory.h"
#include "tensors.h"

namespace shmloader::objects {
namespace {

struct Collector {
  explicit Collector(PyObject* arguments) {
    py::parse(arguments, "pp", &takes_tensors, &takes_arrays);
  }

  py::Ref persistent_id(PyObject* object) {
    Leaf::Kind kind;
    if (takes_tensors && tensors::is_plain(object)) {
      kind = Leaf::kTensor;
    } else if (takes_arrays && arrays::is_plain(object)) {
      kind = Leaf::kArray;
    } else if (PyBytes_CheckExact(object) &&
               static_cast<uint64_t>(PyBytes_Size(object)) >= small_leaf_limit()) {
      kind = Leaf::kBytes;
    } else {
      return py::none();
    }
    const auto [entry, is_new] = positions.emplace(object, found.size());
    if (is_new) found.emplace_back(kind, py::Ref::borrow(object));
    return py::Ref(PyLong_FromSize_t(entry->second));
  }

  py::Ref count(PyObject*) { return py::Ref(PyLong_FromSize_t(found.size())); }

  using Found = std::vector<std::pair<Leaf::Kind, py::Ref>>;
  Found take() {
    positions.clear();
    return std::exchange(found, {});
  }

  int takes_tensors, takes_arrays;
  Found found;
  std::unordered_map<PyObject*, size_t> positions;
};

Leaf describe_bytes(PyObject* object) {
  char* data;
  Py_ssize_t size;
  py::check(PyBytes_AsStringAndSize(object, &data, &size));
  return {Leaf::kBytes, 0, 1, data, {size}, {1}};
}

// The samples as leaves, or none if they are not all plain tensors or all plain arrays.
std::vector<tensors::Inspected> describe_samples(PyObject* tuple) {
  std::vector<tensors::Inspected> samples;
  const Py_ssize_t count = PyTuple_Size(tuple);
  const auto all = [&](bool (*test)(PyObject*)) {
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!test(PyTuple_GetItem(tuple, i))) return false;
    }
    return count > 0;
  };
  if (all(arrays::is_plain)) {
    samples.reserve(static_cast<size_t>(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      samples.push_back({arrays::describe(PyTuple_GetItem(tuple, i)), nullptr});
    }
  } else if (all(tensors::is_bare) && tensors::is_plain(PyTuple_GetItem(tuple, 0))) {
    // torch's dispatcher vets the other samples: it resolves lazy bits and refuses other layouts.
    try {
      samples = tensors::inspect(tuple);
    } catch (const py::Error&) {
      if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) throw;
      PyErr_Clear();
    }
  }
  return samples;
}

}  // namespace

void add_collector_class(PyObject* module) {
  using Class = py::Class<Collector>;
  static PyMethodDef methods[] = {Class::method<&Collector::persistent_id, METH_O>("persistent_id"),
                                  Class::method<&Collector::count, METH_NOARGS>("count"),
                                  {}};
  Class::add_to(module, "shmloader._C.Collector", methods);
}

Packed pack(PyObject* collector, PyObject* skeleton, RingWriter* ring) {
  Collector::Found found = py::Class<Collector>::of(collector).take();
  found.emplace_back(Leaf::kBytes, py::Ref::borrow(skeleton));

  std::vector<tensors::Inspected> inspected;
  {
    const py::Ref list(PyList_New(0));
    for (const auto& [kind, object] : found) {
      if (kind == Leaf::kTensor) py::check(PyList_Append(list.get(), object.get()));
    }
    inspected = tensors::inspect(list.get());
  }
  std::vector<Leaf> leaves;
  std::vector<std::shared_ptr<void>> owners(found.size());
  leaves.reserve(found.size());
  auto next_tensor = inspected.begin();
  for (const auto& [kind, object] : found) {
    if (kind == Leaf::kTensor) {
      owners[leaves.size()] = std::move(next_tensor->owner);
      leaves.push_back(std::move(next_tensor++->leaf));
      leaves.back().storage = tensors::storage_id(object.get());
    } else {
      leaves.push_back((kind == Leaf::kArray ? arrays::describe : describe_bytes)(object.get()));
    }
  }

  Packer packer(leaves, ring);
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!packer.holds(i)) continue;
    owners[i].reset();
    found[i].second = py::Ref();
  }
  std::string message;
  py::without_gil([&] { message = packer.pack(); });
  return {std::move(message), packer.overflowed(), packer.sent_in_place()};
}

py::Ref rebuild(const Unpacked& unpacked) {
  const std::vector<Leaf>& leaves = unpacked.leaves;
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
      object = py::bytes({leaves[i].data, storage.size});
    }
    PyList_SetItem(list.get(), static_cast<Py_ssize_t>(i), object.release());
  }
  return list;
}

py::Ref stack(PyObject* sequence, bool arrays_stay_arrays) {
  const py::Ref tuple(PySequence_Tuple(sequence));  // Keeps the samples while we have no GIL.
  const std::vector<tensors::Inspected> samples = describe_samples(tuple.get());
  if (samples.empty()) return py::none();
  const Leaf& first = samples.front().leaf;
  const uint64_t row_bytes = first.element_count() * static_cast<uint64_t>(first.item_size);
  const auto fits = [&](const tensors::Inspected& sample) {
    const Leaf& leaf = sample.leaf;
    return leaf.dtype == first.dtype && leaf.sizes == first.sizes && leaf.is_c_contiguous();
  };
  if (row_bytes == 0 || !std::all_of(samples.begin(), samples.end(), fits)) return py::none();

  Leaf stacked = first;
  if (first.kind == Leaf::kArray && !arrays_stay_arrays) {
    stacked.kind = Leaf::kTensor;
    stacked.dtype =
        tensors::dtype_for(arrays::kind_of(PyTuple_GetItem(tuple.get(), 0)), first.item_size);
    if (stacked.dtype < 0) return py::none();
  }
  stacked.sizes.insert(stacked.sizes.begin(), static_cast<int64_t>(samples.size()));
  stacked.strides = c_strides(stacked.sizes, stacked.item_size);

  LeaseRef lease;
  py::without_gil([&] {
    const uint64_t total = row_bytes * samples.size();
    lease = allocate_leaf(total);
    char* row = lease->data();
    for (const auto& sample : samples) {
      copy_bytes(row, sample.leaf.data, row_bytes, total);
      row += row_bytes;
    }
  });
  stacked.data = lease->data();
  if (stacked.kind == Leaf::kArray) return arrays::make(stacked, std::move(lease));
  return py::Ref::borrow(PyList_GetItem(tensors::make({{&stacked, lease}}).get(), 0));
}

}  // namespace shmloader::objects
