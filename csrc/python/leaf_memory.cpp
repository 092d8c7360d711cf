#include "python/leaf_memory.h"

// Python 3.10 has this function and slot, but its limited API names them only from 3.11.
#if Py_LIMITED_API < 0x030B0000
extern "C" int PyBuffer_FillInfo(void* view, PyObject*, void*, Py_ssize_t, int readonly, int flags);
#endif

namespace shmloader {
namespace {

constexpr int kGetBufferSlot = 1;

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

int get_buffer(PyObject* self, void* view, int flags) {
  const LeaseRef& lease = py::Class<Memory>::of(self).lease;
  return PyBuffer_FillInfo(view, self, lease->data(), static_cast<Py_ssize_t>(lease->size()), 0,
                           flags);
}

}  // namespace

void add_memory_class(PyObject* module) {
  static PyMethodDef methods[] = {{}};
  py::Class<Memory>::add_to(module, "shmloader._C.Memory", methods,
                            {kGetBufferSlot, reinterpret_cast<void*>(get_buffer)});
}

py::Ref memory_object(LeaseRef lease) { return py::Class<Memory>::create(std::move(lease)); }

}  // namespace shmloader
