#include "python/stacker.h"

#include <cstring>

#include "ipc/loans.h"
#include "memory/copy.h"
#include "python/arrays.h"

namespace shmloader {
namespace {

// Below this, letting other threads run costs more than the copy.
constexpr uint64_t kLeastBytesWithoutGil = 256 << 10;
// torch uses its threads only for rows of more elements, and a forked child may hang in them.
constexpr uint64_t kMostSerialElements = 32768;

template <size_t kBytes>
void copy_rows(char* to, const Column::Row* row, const Column::Row* end) {
  for (; row != end; ++row, to += kBytes) std::memcpy(to, row->data, kBytes);
}

void fill_rows(const Column& column, int64_t first, int64_t end, uint64_t total_bytes) {
  constexpr int64_t kRowsAhead = 6;
  const uint64_t size = column.row_bytes;
  char* to = column.stacked.data + static_cast<uint64_t>(first) * size;
  const Column::Row* rows = column.rows.data();
  if (size == static_cast<uint64_t>(column.stacked.item_size)) {  // No row can have gaps.
    if (size == 4) return copy_rows<4>(to, rows + first, rows + end);
    if (size == 8) return copy_rows<8>(to, rows + first, rows + end);
  }
  for (int64_t i = first; i < end; ++i, to += size) {
    if (i + kRowsAhead < end) {
      __builtin_prefetch(rows[i + kRowsAhead].data);
      __builtin_prefetch(rows[i + kRowsAhead].data + std::min<uint64_t>(size - 1, 64));
    }
    if (rows[i].copy) {
      rows[i].copy->repeat(to, rows[i].data);
    } else {
      copy_bytes(to, rows[i].data, size, total_bytes);
    }
  }
}

}  // namespace

std::vector<Leaf> Stacker::describe(PyObject* tuple) {
  std::vector<Leaf> leaves;
  const Py_ssize_t count = PyTuple_Size(tuple);
  Py_ssize_t array_count = 0;
  while (array_count < count && arrays::is_plain(PyTuple_GetItem(tuple, array_count)))
    ++array_count;
  leaves.reserve(static_cast<size_t>(count));
  if (array_count == count) {
    for (Py_ssize_t i = 0; i < count; ++i) {
      leaves.push_back(arrays::describe(PyTuple_GetItem(tuple, i)));
    }
  } else if (tensors::can_inspect(tuple)) {
    try {
      for (tensors::Inspected& each : tensors::inspect(tuple)) {
        leaves.push_back(std::move(each.leaf));
        owners_.push_back(std::move(each.owner));
      }
    } catch (const py::Error&) {
      if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) throw;
      PyErr_Clear();
    } catch (const std::runtime_error&) {  // torch decides what becomes of such a tensor.
    }
  }
  objects_.push_back(py::Ref::borrow(tuple));
  return leaves;
}

std::optional<Column> Stacker::column_of(const Leaf& row, PyObject* array, size_t count) const {
  Column column{row, row.byte_count(), {}, {}};
  Leaf& stacked = column.stacked;
  if (row.kind == Leaf::kArray && !as_arrays_) {
    stacked.kind = Leaf::kTensor;
    stacked.dtype = tensors::dtype_for(arrays::kind_of(array), row.item_size);
  }
  if (column.row_bytes == 0 || stacked.dtype < 0) return std::nullopt;
  column.becomes_array = as_arrays_ && row.kind == Leaf::kTensor;
  stacked.sizes.insert(stacked.sizes.begin(), static_cast<int64_t>(count));
  stacked.strides = c_strides(stacked.sizes, stacked.item_size);
  column.rows.resize(count);
  return column;
}

std::optional<Column> Stacker::column_of_numbers(PyObject* const* items, size_t count) const {
  PyTypeObject* type = Py_TYPE(items[0]);
  const char kind = type == &PyFloat_Type ? 'f' : type == &PyLong_Type ? 'i' : 'b';
  if (kind == 'b' && type != &PyBool_Type) return std::nullopt;
  Column column;
  column.numbers.resize(count);
  for (size_t i = 0; i < count; ++i) {
    if (Py_TYPE(items[i]) != type) return std::nullopt;
    if (kind == 'i') {
      int overflow;
      column.numbers[i] = PyLong_AsLongLongAndOverflow(items[i], &overflow);
      if (overflow != 0) return std::nullopt;
    } else if (kind == 'f') {
      const double number = PyFloat_AsDouble(items[i]);
      std::memcpy(&column.numbers[i], &number, sizeof number);
    } else {
      reinterpret_cast<char*>(column.numbers.data())[i] = items[i] == Py_True;
    }
  }
  const int64_t item_size = kind == 'b' ? 1 : 8;
  column.stacked = {
      as_arrays_ ? Leaf::kArray : Leaf::kTensor,
      as_arrays_ ? arrays::dtype_for_number(kind) : tensors::dtype_for(kind, item_size),
      item_size,
      nullptr,
      {static_cast<int64_t>(count)},
      {item_size}};
  return column;
}

bool Stacker::can_read(const Leaf& row, const StridedCopy*& copy) {
  copy = nullptr;
  // torch gives rows of four or five dimensions a channels-last result if their strides suggest
  // it, and NumPy follows its rows' order. torch refuses an array with a negative or odd stride.
  const bool strides_matter = row.sizes.size() > (as_arrays_ ? 1 : 3);
  if (strides_matter) return row.strides == c_strides(row.sizes, row.item_size);
  for (const int64_t stride : row.strides) {
    if (stride < 0 || stride % row.item_size != 0) return false;
  }
  if (!row.is_c_contiguous()) {
    // torch's strided copy turns each byte of a bool into 0 or 1.
    const bool is_tensor = row.kind == Leaf::kTensor;
    if (row.dtype == (is_tensor ? tensors::dtype_for('b', 1) : arrays::dtype_for_number('b')))
      return false;
    copy = &copies_.emplace_back(row, c_strides(row.sizes, row.item_size), nullptr, 0);
  }
  return true;
}

void Stacker::add(Column column, PyObject* container, py::Ref key) {
  entries_.push_back({std::move(column), py::Ref::borrow(container), std::move(key), {}, {}});
}

void Stacker::take_spare_storages() {
  std::vector<Entry*> large;
  for (Entry& entry : entries_) {
    if (entry.column.stacked.byte_count() >= kLeastReusedBytes) large.push_back(&entry);
  }
  if (large.empty()) return;
  Dims sizes;
  for (Entry* entry : large)
    sizes.push_back(static_cast<int64_t>(entry->column.stacked.byte_count()));
  const py::Ref storages(
      PyObject_CallMethod(spare_storages, "take", "(O)", tensors::tuple_of(sizes).get()));
  Py_ssize_t i = 0;
  for (Entry* entry : large) {
    entry->storage = py::list_item(storages.get(), i++);
    const py::Ref address(PyObject_CallMethod(entry->storage.get(), "data_ptr", nullptr));
    entry->column.stacked.data = static_cast<char*>(PyLong_AsVoidPtr(address.get()));
  }
}

void Stacker::finish() {
  if (spare_storages) take_spare_storages();
  // In the caller's process a tensor must be torch's own. So is one that a worker will copy anyway.
  const bool in_worker = worker_ring() && !loans::batch_stays_here();
  std::vector<tensors::Blueprint> blueprints;
  for (Entry& entry : entries_) {
    if (entry.storage.get()) continue;
    Leaf& leaf = entry.column.stacked;
    const uint64_t size = leaf.byte_count();
    if (leaf.kind == Leaf::kArray || (in_worker && size >= small_leaf_limit())) {
      entry.lease = allocate_leaf(size);
      leaf.data = entry.lease->data();
    }
    if (leaf.kind == Leaf::kTensor) blueprints.push_back({&leaf, entry.lease});
  }
  const py::Ref made = tensors::make(blueprints);
  fill();
  Py_ssize_t next_tensor = 0;
  for (Entry& entry : entries_) {
    const Leaf& leaf = entry.column.stacked;
    const bool is_array = leaf.kind == Leaf::kArray;
    py::Ref object;
    if (entry.storage.get()) {
      object = is_array ? arrays::make(leaf, std::move(entry.storage))
                        : tensors::over_storage(leaf, entry.storage.get());
    } else {
      object = is_array ? arrays::make(leaf, std::move(entry.lease))
                        : py::Ref::borrow(PyList_GetItem(made.get(), next_tensor++));
    }
    if (entry.column.becomes_array) {
      object = py::Ref(PyObject_CallMethod(object.get(), "numpy", nullptr));
    }
    py::check(PyObject_SetItem(entry.container.get(), entry.key.get(), object.get()));
  }
}

void Stacker::fill() {
  uint64_t total_bytes = 0;
  for (const Entry& entry : entries_) total_bytes += entry.column.stacked.byte_count();
  // The loop reads a batch of its own process on this core, from the cache if it fits.
  const uint64_t uncached_bytes = loans::batch_stays_here() ? total_bytes / 4 : total_bytes;
  const auto fill_all = [&] {
    for (const Entry& entry : entries_) {
      const Column& column = entry.column;
      const auto count = static_cast<int64_t>(column.rows.size());
      const auto fill_part = [&](int64_t first, int64_t end) {
        fill_rows(column, first, end, uncached_bytes);
      };
      if (count == 0) {
        std::memcpy(column.stacked.data, column.numbers.data(), column.stacked.byte_count());
      } else if (!as_arrays_ && column.row_bytes / column.stacked.item_size > kMostSerialElements) {
        tensors::in_parallel(count, fill_part);
      } else {
        fill_part(0, count);
      }
    }
  };
  total_bytes < kLeastBytesWithoutGil ? fill_all() : py::without_gil(fill_all);
}

}  // namespace shmloader
