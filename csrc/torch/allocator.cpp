// The stable ABI cannot replace the allocator, and intercepting operators could change a result.
// But torch's CPU allocator calls c10::alloc_cpu and c10::free_cpu through libc10's import table,
// so we reroute those. Its tensors stay ordinary in every other way. malloc and free are left to
// memory profilers, which reroute them in the same manner.
#include "torch/allocator.h"

#include <atomic>

#include "ipc/loans.h"
#include "memory/import_table.h"
#include "torch/c_api.h"

namespace shmloader::tensors {
namespace {

using namespace libtorch;

constexpr char kLibrary[] = "libc10.so";
constexpr char kAllocate[] = "_ZN3c109alloc_cpuEm", kFree[] = "_ZN3c108free_cpuEPv";

// Set before the calls are rerouted.
void* (*torchs_allocate)(size_t);
void (*torchs_free)(void*);
std::atomic<void*> watched{nullptr};  // Becomes null when torch frees it through us.

void* on_allocate(size_t size) { return loans::allocate(size, torchs_allocate); }

void on_free(void* data) {
  if (data == watched.load(std::memory_order_relaxed)) watched = nullptr;
  loans::release(data, torchs_free);
}

bool tensors_are_freed_through_us() {
  const int64_t size = 64, stride = 1;
  AtenTensorOpaque* tensor;
  void* data = nullptr;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                               aoti_torch_device_type_cpu(), -1, &tensor) != 0) {
    return false;
  }
  aoti_torch_get_data_ptr(tensor, &data);
  watched = data;
  aoti_torch_delete_tensor_object(tensor);
  return data != nullptr && watched.exchange(nullptr) == nullptr;
}

}  // namespace

void let_allocator_borrow() {
  static std::atomic<bool> was_tried{false};
  if (was_tried.exchange(true)) return;
  torchs_allocate = reinterpret_cast<void* (*)(size_t)>(find(kAllocate));
  torchs_free = reinterpret_cast<void (*)(void*)>(find(kFree));
  if (torchs_allocate && torchs_free &&
      reroute_import(kLibrary, kFree, reinterpret_cast<void*>(on_free)) &&
      tensors_are_freed_through_us()) {
    reroute_import(kLibrary, kAllocate, reinterpret_cast<void*>(on_allocate));
  }
}

}  // namespace shmloader::tensors
