#include "cpython/leaf_memory.h"

namespace shmloader {
namespace {

// The stable ABI has this slot, struct and these flags from Python 3.11. Python 3.10 has the same.
constexpr int kGetBufferSlot = 1;
constexpr int kWantsFormat = 0x4, kWantsShape = 0x8, kWantsStrides = 0x10;
struct Buffer {
  void* data;
  PyObject* owner;
  Py_ssize_t size, item_size;
  int is_read_only, rank;
  const char* format;
  Py_ssize_t *shape, *strides, *suboffsets;
  void* internal;
};

struct Memory {
  explicit Memory(LeaseRef held) : lease(std::move(held)) {}
  // Memory(fd): maps a whole shared file.
  explicit Memory(PyObject* arguments) {
    int fd;
    py::parse(arguments, "i", &fd);
    lease = lease_file(fd);
  }

  LeaseRef lease;
};

int get_buffer(PyObject* self, Buffer* view, int flags) {
  const LeaseRef& lease = py::Class<Memory>::of(self).lease;
  *view = {lease->data(),
           py::Ref::borrow(self).release(),
           static_cast<Py_ssize_t>(lease->size()),
           1,
           false,
           1,
           flags & kWantsFormat ? "B" : nullptr,
           flags & kWantsShape ? &view->size : nullptr,
           flags & kWantsStrides ? &view->item_size : nullptr,
           nullptr,
           nullptr};
  return 0;
}

}  // namespace

void add_memory_class(PyObject* module) {
  static PyMethodDef methods[] = {{}};
  py::Class<Memory>::add_to(module, "shmloader._C.Memory", methods,
                            {kGetBufferSlot, reinterpret_cast<void*>(get_buffer)});
}

py::Ref memory_object(LeaseRef lease) { return py::Class<Memory>::create(std::move(lease)); }

}  // namespace shmloader
