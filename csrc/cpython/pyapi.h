// Small helpers over CPython's limited API. All need the GIL unless they say otherwise.
#pragma once

// Use no `#` in an argument format: built with the headers of Python 3.13, it fails on older ones.
#include <Python.h>
#include <unistd.h>

#include <exception>
#include <new>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <utility>

#include "memory/region.h"

namespace shmloader {

// Sets a pointer for as long as it lives.
template <class T>
class Scoped {
 public:
  Scoped(T*& slot, T* value) : slot_(slot), before_(std::exchange(slot, value)) {}
  ~Scoped() { slot_ = before_; }

 private:
  T*& slot_;
  T* before_;
};

}  // namespace shmloader

namespace shmloader::py {

// Thrown when a Python exception is already set.
struct Error {};

// Owns a reference.
class Ref {
 public:
  Ref() = default;
  // Takes a new reference from the C API, and throws if the call failed.
  explicit Ref(PyObject* object) : object_(object) {
    if (object == nullptr) throw Error{};
  }
  static Ref borrow(PyObject* object) {
    Py_XINCREF(object);
    return Ref(object);
  }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline Ref none() { return Ref::borrow(Py_None); }
inline Ref boolean(bool value) { return Ref(PyBool_FromLong(value)); }
inline Ref bytes(std::string_view text) {
  return Ref(PyBytes_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size())));
}
// It does not keep the memory alive.
inline Ref memory_view(std::string_view bytes) {
  constexpr int kReadOnly = 0x100;
  return Ref(PyMemoryView_FromMemory(const_cast<char*>(bytes.data()),
                                     static_cast<Py_ssize_t>(bytes.size()), kReadOnly));
}
inline void check(int status) {
  if (status < 0) throw Error{};
}

// An interned string that is never freed.
inline PyObject* name(const char* text) { return Ref(PyUnicode_InternFromString(text)).release(); }
inline Ref call_method(PyObject* object, PyObject* method) {
  return Ref(PyObject_CallMethodObjArgs(object, method, nullptr));
}

// An item of a list that other threads may change.
inline Ref list_item(PyObject* list, Py_ssize_t i) {
#ifdef Py_GIL_DISABLED
  return Ref(PyList_GetItemRef(list, i));
#else
  return Ref::borrow(PyList_GetItem(list, i));
#endif
}

// Of a list or a tuple.
inline Ref item_of(PyObject* sequence, Py_ssize_t i) {
  return PyList_Check(sequence) ? list_item(sequence, i)
                                : Ref::borrow(PyTuple_GetItem(sequence, i));
}

// On free-threaded Python, this guards our objects as the GIL does elsewhere: one thread at a time
// runs the extension's calls, and it lets go whenever it would have let go of the GIL to wait.
class Turn {
#ifdef Py_GIL_DISABLED
 public:
  Turn() { PyCriticalSection_Begin(&section_, lock()); }
  ~Turn() { PyCriticalSection_End(&section_); }

 private:
  static PyObject* lock() {
    static PyObject* const object = PyList_New(0);  // First needed as the module is imported.
    return object;
  }

  PyCriticalSection section_;
#endif
};
struct NoTurn {};

// The contents of a bytes object.
inline std::string_view view_of(PyObject* object) {
  char* data;
  Py_ssize_t size;
  check(PyBytes_AsStringAndSize(object, &data, &size));
  return {data, static_cast<size_t>(size)};
}

template <class... Outputs>
void parse(PyObject* arguments, const char* format, Outputs*... outputs) {
  if (!PyArg_ParseTuple(arguments, format, outputs...)) throw Error{};
}

// Runs `body` with the GIL released.
template <class Body>
void without_gil(Body body) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // The interpreter is exiting and unwinds this daemon thread, which would run our destructors
    // without the GIL. Sleep until the process ends, as Python itself does from 3.14.
    for (;;) pause();
  }
  if (failure) std::rethrow_exception(failure);
}

// Runs `body`, which returns a Ref, and turns C++ exceptions into Python's.
template <class Guard = Turn, class Body>
PyObject* guarded(Body body) {
  [[maybe_unused]] const Guard guard{};
  try {
    return body().release();
  } catch (const Error&) {
  } catch (const Shortage& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError,
                    "shmloader could not allocate memory. Raise `ulimit -v` or the memory limit, "
                    "keep fewer batches, or lower batch_size.");
  } catch (const std::system_error& error) {
    PyObject* details = Py_BuildValue("(is)", error.code().value(), error.what());
    if (details) PyErr_SetObject(PyExc_OSError, details);
    Py_XDECREF(details);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <Ref (*kFunction)(PyObject* arguments), int kFlags = METH_VARARGS>
PyMethodDef function(const char* name) {
  const auto call = [](PyObject*, PyObject* arguments) {
    return guarded([&] { return kFunction(arguments); });
  };
  return {name, call, kFlags, nullptr};
}

// A Python class whose instances each own one T. Python calls `T(arguments)`, and methods that
// take the tuple of their arguments.
template <class T>
class Class {
 public:
  static T& of(PyObject* object) {
    if (!PyObject_TypeCheck(object, type_)) throw std::invalid_argument("wrong kind of object");
    return *reinterpret_cast<Instance*>(object)->value;
  }

  template <class... Arguments>
  static Ref create(Arguments&&... arguments) {
    Ref object(PyType_GenericAlloc(type_, 0));
    reinterpret_cast<Instance*>(object.get())->value = new T(std::forward<Arguments>(arguments)...);
    return object;
  }

  template <Ref (T::*kMethod)(PyObject*), int kFlags = METH_VARARGS, class Guard = Turn>
  static PyMethodDef method(const char* name) {
    const auto call = [](PyObject* self, PyObject* arguments) {
      return guarded<Guard>([&] { return (of(self).*kMethod)(arguments); });
    };
    return {name, call, kFlags, nullptr};
  }

  // `name` and `methods` must be static.
  static void add_to(PyObject* module, const char* name, PyMethodDef* methods,
                     PyType_Slot extra = {0, nullptr}) {
    PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(construct)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_methods, methods},
                           extra,
                           {0, nullptr}};
    PyType_Spec spec{name, sizeof(Instance), 0, Py_TPFLAGS_DEFAULT, slots};
    type_ = reinterpret_cast<PyTypeObject*>(Ref(PyType_FromSpec(&spec)).release());
    check(PyModule_AddType(module, type_));
  }

 private:
  struct Instance {
    PyObject base;
    T* value;
  };

  static PyObject* construct(PyTypeObject*, PyObject* arguments, PyObject*) {
    return guarded([&] { return create(arguments); });
  }

  static void destroy(PyObject* self) {
    delete reinterpret_cast<Instance*>(self)->value;
    PyObject_Free(self);
    Py_DECREF(type_);
  }

  static inline PyTypeObject* type_ = nullptr;
};

}  // namespace shmloader::py
