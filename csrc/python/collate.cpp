#include "python/batches.h"
// Python.h comes first.
#include "ipc/loans.h"
#include "python/stacker.h"

namespace shmloader {
namespace {

constexpr int kMostDepth = 32;

using Items = std::vector<PyObject*>;

// Of exactly a tuple or a list.
Py_ssize_t size_of(PyObject* sequence) { return Py_SIZE(sequence); }
bool is_sequence(PyObject* object) {
  return PyTuple_CheckExact(object) || PyList_CheckExact(object);
}

class Collation {
 public:
  Collation(bool as_arrays, PyObject* fallback)
      : stacker_(as_arrays), as_arrays_(as_arrays), fallback_(fallback) {}

  // `column` is the tuple or list that torch would pass on, since a column of strings stays as it
  // is.
  void collate_into(PyObject* container, py::Ref key, PyObject* column, int depth) {
    const py::Ref tuple(PySequence_Tuple(column));  // Keeps the items, whatever Python code runs.
    Items items(static_cast<size_t>(size_of(tuple.get())));
    for (size_t i = 0; i < items.size(); ++i) {
      items[i] = PyTuple_GetItem(tuple.get(), static_cast<Py_ssize_t>(i));
    }
    py::Ref value;
    if (!items.empty() && depth < kMostDepth) {
      if (PyUnicode_CheckExact(items[0]) || PyBytes_CheckExact(items[0])) {
        value = py::Ref::borrow(column);
      } else if (PyDict_CheckExact(items[0])) {
        value = collate_dicts(items, depth);
      } else if (is_sequence(items[0])) {
        value = collate_sequences(items, depth);
      } else if (std::optional<Column> leaf = stack(tuple.get(), items)) {
        return stacker_.add(std::move(*leaf), container, std::move(key));
      }
    }
    if (!value.get()) value = py::Ref(PyObject_CallFunctionObjArgs(fallback_, column, nullptr));
    py::check(PyObject_SetItem(container, key.get(), value.get()));
  }

  void finish() { stacker_.finish(); }

 private:
  // These two return an empty reference for what they leave to the fallback.
  py::Ref collate_dicts(const Items& items, int depth) {
    for (PyObject* item : items) {
      if (!PyDict_CheckExact(item)) return {};
    }
    py::Ref result(PyDict_Copy(items[0]));
    const py::Ref keys(PyDict_Keys(items[0]));
    for (Py_ssize_t k = 0; k < size_of(keys.get()); ++k) {
      PyObject* key = PyList_GetItem(keys.get(), k);
      const py::Ref column(PyList_New(static_cast<Py_ssize_t>(items.size())));
      Py_ssize_t i = 0;
      for (PyObject* item : items) {
        PyList_SetItem(column.get(), i++, py::Ref(PyObject_GetItem(item, key)).release());
      }
      collate_into(result.get(), py::Ref::borrow(key), column.get(), depth + 1);
    }
    return result;
  }

  py::Ref collate_sequences(const Items& items, int depth) {
    const Py_ssize_t size = size_of(items[0]);
    for (PyObject* item : items) {
      if (!is_sequence(item) || size_of(item) != size) return {};
    }
    py::Ref result(PySequence_List(items[0]));
    for (Py_ssize_t k = 0; k < size; ++k) {
      const py::Ref column(PyTuple_New(static_cast<Py_ssize_t>(items.size())));
      Py_ssize_t i = 0;
      for (PyObject* item : items) {
        PyTuple_SetItem(column.get(), i++, py::item_of(item, k).release());
      }
      collate_into(result.get(), py::Ref(PyLong_FromSsize_t(k)), column.get(), depth + 1);
    }
    return result;
  }

  std::optional<Column> stack(PyObject* tuple, const Items& items) {
    if (auto numbers = stacker_.column_of_numbers(items.data(), items.size())) return numbers;
    if (tensors::is_tensor(items[0]) && is_torchs_job(items)) return std::nullopt;
    const std::vector<Leaf> rows = stacker_.describe(tuple);
    if (rows.empty()) return std::nullopt;
    std::optional<Column> column = stacker_.column_of(rows[0], items[0], rows.size());
    const StridedCopy* copy = nullptr;
    for (size_t i = 0; column && i < rows.size(); ++i) {
      const Leaf& row = rows[i];
      if (row.dtype != rows[0].dtype || row.sizes != rows[0].sizes) return std::nullopt;
      const bool like_last = i > 0 && row.strides == rows[i - 1].strides;
      if (!like_last && !stacker_.can_read(row, copy)) return std::nullopt;
      column->rows[i] = {row.data, copy};
    }
    return column;
  }

  // Describing a tensor costs more than torch takes to stack a small one.
  bool is_torchs_job(const Items& items) const {
    if (as_arrays_ || !loans::batch_stays_here()) return false;
    const uint64_t row_bytes = tensors::byte_count(items[0]);
    return row_bytes < 16 << 10 || row_bytes * items.size() < Stacker::kLeastReusedBytes;
  }

  Stacker stacker_;
  const bool as_arrays_;
  PyObject* const fallback_;
};

}  // namespace

py::Ref collate(PyObject* samples, bool as_arrays, PyObject* fallback) {
  if (!is_sequence(samples)) {
    return py::Ref(PyObject_CallFunctionObjArgs(fallback, samples, nullptr));
  }
  const py::Ref holder(Py_BuildValue("[O]", Py_None));
  Collation collation(as_arrays, fallback);
  collation.collate_into(holder.get(), py::Ref(PyLong_FromLong(0)), samples, 0);
  collation.finish();
  return py::Ref::borrow(PyList_GetItem(holder.get(), 0));
}

}  // namespace shmloader
