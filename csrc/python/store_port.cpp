#include "python/ports.h"
// Python.h comes first.
#include "ipc/sample_store.h"
#include "python/objects.h"

namespace shmloader {
namespace {

SharedFile file_for(PyObject* arguments) {
  int fd;
  unsigned long long slot_count, max_bytes;
  py::parse(arguments, "iKK", &fd, &slot_count, &max_bytes);
  return fd < 0 ? SampleStore::create_file(slot_count, max_bytes) : SharedFile(Fd(fd));
}

struct StorePort {
  explicit StorePort(PyObject* arguments) : store(file_for(arguments)) {}

  py::Ref fileno(PyObject*) { return py::Ref(PyLong_FromLong(store.fd())); }

  py::Ref get(PyObject* arguments) {
    unsigned long long slot;
    py::parse(arguments, "K", &slot);
    const std::optional<std::string_view> entry = store.find(slot);
    if (!entry) return py::none();
    return py::Ref(PyTuple_Pack(1, objects::decode_bytes(*entry).get()));
  }

  py::Ref add(PyObject* arguments) {
    unsigned long long slot;
    PyObject* bytes;
    py::parse(arguments, "KS", &slot, &bytes);
    const std::string_view entry = py::view_of(bytes);
    bool is_stored = false;
    py::without_gil([&] { is_stored = store.add(slot, entry); });
    return py::boolean(is_stored);
  }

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
  static PyMethodDef methods[] = {
      Port::method<&StorePort::fileno>("fileno"), Port::method<&StorePort::get>("get"),
      Port::method<&StorePort::add>("add"),       Port::method<&StorePort::is_full>("is_full"),
      Port::method<&StorePort::counts>("counts"), {}};
  Port::add_to(module, "shmloader._C.SampleStore", methods);
}

}  // namespace shmloader
