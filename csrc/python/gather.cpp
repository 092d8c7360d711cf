#include "python/batches.h"
// Python.h comes first.
#include <algorithm>
#include <cstring>

#include "python/arrays.h"
#include "python/stacker.h"

namespace shmloader {
namespace {

constexpr int kMostDepth = 64;

// As in shmloader/_fetch/tables.py.
enum Kind : long { kTable, kTables, kSubset, kConcat, kStack };

// A row of a dataset, and its place in the batch.
struct Pick {
  int64_t index;
  size_t place;
};
using Picks = std::vector<Pick>;

// One field of the batch. The parts of a ConcatDataset fill it in turn, and must agree on it.
struct Field {
  enum { kUnknown, kLeaf, kList, kDict } shape = kUnknown;
  std::vector<Field> children;
  py::Ref keys;  // A tuple, for a dict.
  Leaf row;      // Of a leaf, as its first table has it.
  std::optional<Column> column;
};

// A bool would index a tensor as a mask.
bool read_index(PyObject* object, int64_t& index) {
  if (PyLong_CheckExact(object)) {
    int overflow;
    index = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0;
  }
  return arrays::is_integer(object) && read_index(py::Ref(PyNumber_Index(object)).get(), index);
}

bool wrap_into(int64_t& index, int64_t length) {
  if (index < 0) index += length;
  return index >= 0 && index < length;
}

// The rows of a 1-D array become NumPy scalars, which changes these bytes on the way.
bool survives_as_scalar(const char* data, char kind, int64_t item_size) {
  if (kind == 'b') return *data == 0 || *data == 1;
  if (kind == 'f' && item_size == 2) {
    uint16_t bits;
    std::memcpy(&bits, data, sizeof bits);
    return (bits & 0x7fff) <= 0x7c00;  // Any NaN.
  }
  const bool has_singles = item_size == (kind == 'f' ? 4 : kind == 'c' ? 8 : 0);
  for (int64_t at = 0; has_singles && at < item_size; at += 4) {
    uint32_t bits;
    std::memcpy(&bits, data + at, sizeof bits);
    bits &= 0x7fffffff;
    if (bits > 0x7f800000 && bits < 0x7fc00000) return false;  // A signalling NaN.
  }
  return true;
}

// Each method returns false where the ordinary path must decide, errors included.
class Gathering {
 public:
  Gathering(bool as_arrays, PyObject* describe, size_t count)
      : stacker_(as_arrays), describe_(describe), count_(count) {}

  bool from_dataset(PyObject* dataset, const Picks& picks, Field& field, int depth) {
    const py::Ref found(PyObject_CallFunctionObjArgs(describe_, dataset, nullptr));
    if (found.get() == Py_None || depth > kMostDepth) return false;
    long kind;
    PyObject *first, *second;
    py::parse(found.get(), "lOO", &kind, &first, &second);
    if (kind == kSubset) return from_subset(first, second, picks, field, depth + 1);
    if (kind == kConcat) return from_concat(first, second, picks, field, depth + 1);
    if (kind == kTable) return from_tables(first, picks, &field);
    if (!agrees(field, PyTuple_Size(first), second)) return false;
    if (kind == kTables) return from_tables(first, picks, field.children.data());
    Py_ssize_t i = 0;
    return std::all_of(field.children.begin(), field.children.end(), [&](Field& child) {
      return from_dataset(PyTuple_GetItem(first, i++), picks, child, depth + 1);
    });
  }

  void assemble(Field& field, PyObject* container, py::Ref key) {
    if (field.column) return stacker_.add(std::move(*field.column), container, std::move(key));
    const bool is_dict = field.shape == Field::kDict;
    const py::Ref value(is_dict ? PyDict_New() : PyList_New(0));
    py::check(PyObject_SetItem(container, key.get(), value.get()));
    Py_ssize_t i = 0;
    for (Field& child : field.children) {
      py::Ref name = is_dict ? py::Ref::borrow(PyTuple_GetItem(field.keys.get(), i++))
                             : py::Ref(PyLong_FromSsize_t(i++));
      py::check(is_dict ? PyDict_SetItem(value.get(), name.get(), Py_None)
                        : PyList_Append(value.get(), Py_None));
      assemble(child, value.get(), std::move(name));
    }
  }

  void finish() { stacker_.finish(); }

 private:
  // `keys` is None for a list.
  static bool agrees(Field& field, Py_ssize_t size, PyObject* keys) {
    const auto shape = keys == Py_None ? Field::kList : Field::kDict;
    if (field.shape == Field::kUnknown) {
      field.shape = shape;
      field.keys = py::Ref::borrow(keys);
      field.children.resize(static_cast<size_t>(size));
    }
    if (field.shape != shape || field.children.size() != static_cast<size_t>(size)) return false;
    const int same = PyObject_RichCompareBool(field.keys.get(), keys, Py_EQ);
    py::check(same);
    return same && size > 0;
  }

  bool from_tables(PyObject* tuple, const Picks& picks, Field* fields) {
    std::vector<Leaf> tables = stacker_.describe(tuple);
    for (size_t t = 0; t < tables.size(); ++t) {
      PyObject* object = PyTuple_GetItem(tuple, static_cast<Py_ssize_t>(t));
      if (!from_table(std::move(tables[t]), object, picks, fields[t])) return false;
    }
    return !tables.empty();
  }

  bool from_table(Leaf row, PyObject* object, const Picks& picks, Field& field) {
    if (row.sizes.empty()) return false;
    const int64_t length = row.sizes[0], step = row.strides[0];
    row.sizes.erase(row.sizes.begin());
    row.strides.erase(row.strides.begin());
    if (field.shape == Field::kUnknown) {
      field.shape = Field::kLeaf;
      field.row = row;
      field.column = stacker_.column_of(row, object, count_);
    }
    const StridedCopy* copy;
    if (!field.column || row.kind != field.row.kind || row.dtype != field.row.dtype ||
        row.sizes != field.row.sizes || !stacker_.can_read(row, copy)) {
      return false;
    }
    const char scalar_kind =
        row.kind == Leaf::kArray && row.sizes.empty() ? arrays::kind_of(object) : 0;
    for (auto [index, place] : picks) {
      if (!wrap_into(index, length)) return false;
      if (scalar_kind && !survives_as_scalar(row.data + index * step, scalar_kind, row.item_size)) {
        return false;
      }
      field.column->rows[place] = {row.data + index * step, copy};
    }
    return true;
  }

  // `indices` is a list, a tuple, a range, or an int32 or int64 array.
  bool from_subset(PyObject* dataset, PyObject* indices, Picks picks, Field& field, int depth) {
    const int64_t length = PyObject_Length(indices);
    py::check(static_cast<int>(std::min<int64_t>(length, 0)));
    for (Pick& pick : picks) {
      if (!wrap_into(pick.index, length)) return false;
    }
    if (arrays::is_array(indices)) {
      const Leaf array = arrays::describe(indices);
      for (Pick& pick : picks) {
        const char* at = array.data + pick.index * array.strides[0];
        int32_t narrow;
        std::memcpy(&narrow, at, sizeof narrow);
        pick.index = narrow;
        if (array.item_size == 8) std::memcpy(&pick.index, at, sizeof pick.index);
      }
    } else {
      if (PyList_CheckExact(indices)) {  // So that the cache misses of a shuffle overlap.
        for (const Pick& pick : picks) __builtin_prefetch(PyList_GetItem(indices, pick.index));
      }
      for (Pick& pick : picks) {
        const py::Ref item(PySequence_GetItem(indices, pick.index));
        if (!read_index(item.get(), pick.index)) return false;
      }
    }
    return from_dataset(dataset, picks, field, depth);
  }

  // `parts` and `ends` are lists.
  bool from_concat(PyObject* parts, PyObject* ends, const Picks& picks, Field& field, int depth) {
    const Py_ssize_t count = PyList_Size(ends);
    if (PyList_Size(parts) != count) return false;
    std::vector<std::pair<Py_ssize_t, Pick>> sorted;
    sorted.reserve(picks.size());
    for (const Pick& pick : picks) {
      // As bisect_right. A negative index would need the dataset's own __len__.
      Py_ssize_t low = 0, high = count;
      int64_t start = 0, end;
      while (low < high) {
        const Py_ssize_t middle = (low + high) / 2;
        if (!read_index(py::list_item(ends, middle).get(), end)) return false;
        if (pick.index < end) {
          high = middle;
        } else {
          low = middle + 1;
          start = end;
        }
      }
      if (pick.index < 0 || low == count) return false;
      sorted.push_back({low, {pick.index - start, pick.place}});
    }
    std::sort(sorted.begin(), sorted.end(), [](auto& a, auto& b) { return a.first < b.first; });
    // Looking into a part costs as much as loading two or three of its samples.
    size_t part_count = 1;
    for (size_t i = 1; i < sorted.size(); ++i) part_count += sorted[i].first != sorted[i - 1].first;
    if (part_count > 4 && 3 * part_count > sorted.size()) return false;
    Picks share;
    for (size_t i = 0; i < sorted.size(); ++i) {
      share.push_back(sorted[i].second);
      if (i + 1 < sorted.size() && sorted[i + 1].first == sorted[i].first) continue;
      const py::Ref part = py::list_item(parts, sorted[i].first);
      if (!from_dataset(part.get(), share, field, depth)) return false;
      share.clear();
    }
    return true;
  }

  Stacker stacker_;
  PyObject* const describe_;
  const size_t count_;
};

}  // namespace

py::Ref gather(PyObject* dataset, PyObject* indices, bool as_arrays, PyObject* describe) {
  if (!PyList_CheckExact(indices) || PyList_Size(indices) == 0) return py::none();
  Picks picks(static_cast<size_t>(PyList_Size(indices)));
  for (size_t i = 0; i < picks.size(); ++i) {
    picks[i].place = i;
    const py::Ref index = py::list_item(indices, static_cast<Py_ssize_t>(i));
    if (!read_index(index.get(), picks[i].index)) return py::none();
  }
  Gathering gathering(as_arrays, describe, picks.size());
  Field batch;
  if (!gathering.from_dataset(dataset, picks, batch, 0)) return py::none();
  const py::Ref holder(Py_BuildValue("[O]", Py_None));
  gathering.assemble(batch, holder.get(), py::Ref(PyLong_FromLong(0)));
  gathering.finish();
  return py::Ref::borrow(PyList_GetItem(holder.get(), 0));
}

}  // namespace shmloader
