// The stable ABI cannot replace the allocator, and intercepting operators could change a result.
// But the allocator's only calls of posix_memalign and free are in libc10, so we reroute those.
// Its tensors stay ordinary in every other way.
#include "torch/allocator.h"

#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "ipc/loans.h"
#include "memory/import_table.h"
#include "torch/c_api.h"

namespace shmloader::tensors {
namespace {

using namespace libtorch;

constexpr char kLibrary[] = "libc10.so";

std::atomic<void*> watched{nullptr};  // Becomes null when torch frees it through us.

int on_allocate(void** data, size_t alignment, size_t size) {
  void* found = loans::allocate(size, alignment);
  if (found == nullptr && size != 0) return ENOMEM;
  *data = found;
  return 0;
}

void on_free(void* data) {
  if (data == watched.load(std::memory_order_relaxed)) watched = nullptr;
  loans::release(data);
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
  if (!was_tried.exchange(true) &&
      reroute_import(kLibrary, "free", reinterpret_cast<void*>(on_free)) &&
      tensors_are_freed_through_us()) {
    reroute_import(kLibrary, "posix_memalign", reinterpret_cast<void*>(on_allocate));
  }
}

}  // namespace shmloader::tensors
