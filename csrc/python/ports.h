// The Python classes over what processes share: Ring, ConsumerPort, WorkerPort and SampleStore.
// shmloader/_base/extension_api.pyi documents their methods.
#pragma once

#include "cpython/pyapi.h"

namespace shmloader {

// When a worker began a result, by Python's `perf_counter`, and how long its first steps took.
struct Timing {
  double began_at, fetch_s, collate_s;
};

// Starts every task and result. `kind` and `id` mean nothing to the C++.
struct MessageHeader {
  long long kind, id;
  long long ticket;  // Of a task that either side may claim; otherwise negative.
  Span stashed;      // Where in the ring a task's body is, unless it follows.
  double busy_s;     // What a result cost its worker.
  Timing timing;
};

inline MessageHeader header_of(const std::string& message) {
  MessageHeader header{};
  message.copy(reinterpret_cast<char*>(&header), sizeof header);
  return header;
}

void add_consumer_classes(PyObject* module);
py::Ref wait_for_result(PyObject* arguments);
void add_worker_class(PyObject* module);
void add_store_class(PyObject* module);
void add_image_functions(PyObject* module);
void add_warp_functions(PyObject* module);

}  // namespace shmloader
