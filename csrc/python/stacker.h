// Makes all the stacked leaves of one batch together, for collate.cpp and gather.cpp.
#pragma once

#include "cpython/pyapi.h"
// Python.h comes first.
#include <deque>
#include <optional>

#include "torch/tensors.h"
#include "wire/strided_copy.h"

namespace shmloader {

// Rows of one dtype and shape, which become one leaf.
struct Column {
  Leaf stacked;
  uint64_t row_bytes = 0;
  struct Row {
    const char* data = nullptr;
    const StridedCopy* copy = nullptr;  // Null if the row has no gaps.
  };
  std::vector<Row> rows;
  std::vector<int64_t> numbers;  // The leaf's bytes, if it is made of Python numbers.
  bool becomes_array = false;    // Though it is made as a tensor.
};

class Stacker {
 public:
  // malloc reuses smaller blocks well enough.
  static constexpr uint64_t kLeastReusedBytes = kMiB;
  // While this thread makes a batch for the process's own use: a Python `SpareStorages`.
  static inline thread_local PyObject* spare_storages = nullptr;

  // With `as_arrays`, every leaf is an ndarray, and otherwise a tensor.
  explicit Stacker(bool as_arrays) : as_arrays_(as_arrays) {}

  // Describes plain tensors or plain arrays, and keeps them alive. Empty for any other tuple.
  std::vector<Leaf> describe(PyObject* tuple);
  // A column for `count` rows like `row`, unless stacking them could differ from torch's result.
  // `array` is the row's array or its table, if it is NumPy's.
  std::optional<Column> column_of(const Leaf& row, PyObject* array, size_t count) const;
  // For a tuple or list of Python ints, of floats or of bools.
  std::optional<Column> column_of_numbers(PyObject* const* items, size_t count) const;
  // Whether stacking could take `row` as it lies. Sets `copy` for rows that have gaps.
  bool can_read(const Leaf& row, const StridedCopy*& copy);

  // The leaf will be `container[key]`.
  void add(Column column, PyObject* container, py::Ref key);
  // Makes the leaves, and puts each in its place.
  void finish();

 private:
  struct Entry {
    Column column;
    py::Ref container, key;
    // At most one of these is set. Otherwise torch allocates.
    LeaseRef lease;
    py::Ref storage;
  };

  void take_spare_storages();
  void fill();

  const bool as_arrays_;
  std::vector<Entry> entries_;
  std::deque<StridedCopy> copies_;
  std::vector<py::Ref> objects_;
  std::vector<std::shared_ptr<void>> owners_;
};

}  // namespace shmloader
