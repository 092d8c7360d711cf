#include "python/ports.h"
// Python.h comes first.
#include "ipc/sample_store.h"
#include "memory/checksum.h"
#include "memory/headroom.h"
#include "python/arrays.h"

namespace shmloader {
namespace {

SharedFile file_for(PyObject* arguments) {
  int fd;
  unsigned long long slot_count, max_bytes;
  py::parse(arguments, "iKK", &fd, &slot_count, &max_bytes);
  return fd < 0 ? SampleStore::create_file(slot_count, max_bytes) : SharedFile(Fd(fd));
}

// A tuple of bytes objects and flat arrays of bytes, which keeps them alive.
std::vector<std::string_view> pieces_in(PyObject* tuple) {
  if (!PyTuple_Check(tuple)) throw std::invalid_argument("the pieces must be in a tuple");
  std::vector<std::string_view> pieces;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i) {
    PyObject* piece = PyTuple_GetItem(tuple, i);
    if (arrays::is_array(piece)) {
      pieces.emplace_back(arrays::describe(piece).data, arrays::byte_count(piece));
    } else {
      pieces.push_back(py::view_of(piece));
    }
  }
  return pieces;
}

py::Ref checksum_of(PyObject* tuple) {
  Checksum checksum;
  for (const std::string_view piece : pieces_in(tuple)) checksum.add(piece);
  return py::Ref(PyLong_FromUnsignedLongLong(checksum.finish()));
}

py::Ref memory_at(PyObject* arguments) {
  unsigned long long address;
  Py_ssize_t size;
  py::parse(arguments, "Kn", &address, &size);
  constexpr int kWritable = 0x200;
  return py::Ref(PyMemoryView_FromMemory(reinterpret_cast<char*>(address), size, kWritable));
}

py::Ref has_room_to_spare(PyObject* arguments) {
  unsigned long long size;
  py::parse(arguments, "K", &size);
  try {
    require_room_to_spare(size);
  } catch (const Shortage&) {
    return py::boolean(false);
  }
  return py::boolean(true);
}

struct StorePort {
  explicit StorePort(PyObject* arguments) : store(file_for(arguments)) {}

  py::Ref fileno(PyObject*) { return py::Ref(PyLong_FromLong(store.fd())); }

  py::Ref find(PyObject* arguments) {
    unsigned long long slot;
    py::parse(arguments, "K", &slot);
    const std::optional<std::string_view> entry = store.find(slot);
    return entry ? py::memory_view(*entry) : py::none();
  }

  py::Ref add(PyObject* arguments) {
    unsigned long long slot;
    PyObject* tuple;
    int replaces;
    py::parse(arguments, "KOp", &slot, &tuple, &replaces);
    const std::vector<std::string_view> pieces = pieces_in(tuple);
    py::without_gil([&] { store.add(slot, pieces, replaces); });
    return py::none();
  }

  py::Ref count_read(PyObject* is_hit) {
    store.count_read(is_hit == Py_True);
    return py::none();
  }

  py::Ref is_closed(PyObject*) { return py::boolean(store.header().is_closed); }
  py::Ref is_full(PyObject*) { return py::boolean(store.header().is_full); }

  py::Ref counts(PyObject*) {
    const SampleStore::Header& header = store.header();
    const auto read = [](const auto& counter) -> unsigned long long { return counter; };
    return py::Ref(Py_BuildValue("KKKK", read(header.hits), read(header.misses),
                                 read(header.entry_count), read(header.used_bytes)));
  }

  SampleStore store;
};

}  // namespace

void add_store_class(PyObject* module) {
  using Port = py::Class<StorePort>;
  static PyMethodDef methods[] = {Port::method<&StorePort::fileno>("fileno"),
                                  Port::method<&StorePort::find>("find"),
                                  Port::method<&StorePort::count_read, METH_O>("count_read"),
                                  Port::method<&StorePort::is_closed>("is_closed"),
                                  Port::method<&StorePort::add>("add"),
                                  Port::method<&StorePort::is_full>("is_full"),
                                  Port::method<&StorePort::counts>("counts"),
                                  {}};
  Port::add_to(module, "shmloader._C.SampleStore", methods);
  static PyMethodDef functions[] = {py::function<checksum_of, METH_O>("checksum"),
                                    py::function<memory_at>("memory_at"),
                                    py::function<has_room_to_spare>("has_room_to_spare"),
                                    {}};
  py::check(PyModule_AddFunctions(module, functions));
}

}  // namespace shmloader
