// The operators: allocation, views and copies of its own, and the CPU's for the rest.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>

#include "memory.h"

namespace slow {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
inline std::atomic<double> copy_seconds = 0;
inline std::atomic<int64_t> copies = 0, async_copies = 0;
inline thread_local bool in_fallback = false;

inline Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool> pin,
                    optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_generic(size, &device_allocator, kKeys, c10::dtype_or_default(dtype),
                                   format);
}

inline Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                            optional<at::ScalarType> dtype, optional<at::Layout>,
                            optional<at::Device> device, optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

inline const Tensor& resize(const Tensor& self, at::IntArrayRef size,
                            optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(self.device());
  // Growing moves the old bytes on this thread.
  if (self.storage().nbytes()) wait(tail(current_stream()));
  return at::native::resize_(self, size, format);
}

// Like a real kernel, queued work has only addresses, and keeps no tensor's memory alive.
inline Tensor borrow(const Tensor& tensor) {
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  // Bad arguments must raise here, because the stream's thread has nobody to raise to.
  at::assert_no_internal_overlap(to);
  Task task{.work = [source = borrow(from).expand(to.sizes()), target = borrow(to)] {
    const c10::InferenceMode mode;  // The aliases are inference tensors if the caller was in it.
    target.copy_(source);
  }};
  if (to.numel() == 0) return to;

  if (!from.is_cpu() && !to.is_cpu()) {
    // Between devices, CUDA orders the copy with the current streams of both.
    const auto stream = current_stream(from.device()), other = current_stream(to.device());
    task.after = tail(other);
    const Mark done = enqueue(stream, std::move(task));
    if (other != stream) enqueue(other, {.after = done});
    return to;
  }

  const void* host = (from.is_cpu() ? from : to).const_data_ptr();
  const bool async = non_blocking && is_pinned(host), upload = from.is_cpu() && !in_fallback;
  if (upload) {
    task.kind = kCopy;
    task.seconds = copy_seconds;
  }
  const Mark done = enqueue(current_stream((from.is_cpu() ? to : from).device()), std::move(task));
  // Counted once queued, so that a test which sees the count can synchronize with the copy.
  async_copies += upload && async;
  copies += upload;
  async ? keep_until(host, done) : wait(done);
  return to;
}

inline Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return to.copy_(from);
}

inline void record_tensor(Tensor& self, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kType, "Not a stream of the slow device: ", stream);
  record_stream(self.storage().data(), stream);
}

// Goes through blocking copies on the current stream. They stand for a kernel, so they are neither
// counted nor slowed.
inline void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto restore =
      c10::make_scope_exit([before = std::exchange(in_fallback, true)] { in_fallback = before; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("record_stream", record_tensor);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}

}  // namespace slow
