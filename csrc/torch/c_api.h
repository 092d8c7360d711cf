// The C functions of LibTorch that we call. They are looked up in the torch that is running, so
// the build needs no torch. tests/base/test_handoff.py compares the types with torch's headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct AtenTensorOpaque;
struct StableListOpaque;
class TorchLibraryOpaque;

// In torch 2.6 and later. A function that returns int32_t and has parameters gives 0 for success.
#define SHMLOADER_IN_EVERY_TORCH(F)                                                    \
  F(aoti_torch_device_type_cpu, int32_t())                                             \
  F(aoti_torch_dtype_bool, int32_t())                                                  \
  F(aoti_torch_dtype_uint8, int32_t())                                                 \
  F(aoti_torch_dtype_uint16, int32_t())                                                \
  F(aoti_torch_dtype_uint32, int32_t())                                                \
  F(aoti_torch_dtype_int8, int32_t())                                                  \
  F(aoti_torch_dtype_int16, int32_t())                                                 \
  F(aoti_torch_dtype_int32, int32_t())                                                 \
  F(aoti_torch_dtype_int64, int32_t())                                                 \
  F(aoti_torch_dtype_float16, int32_t())                                               \
  F(aoti_torch_dtype_float32, int32_t())                                               \
  F(aoti_torch_dtype_float64, int32_t())                                               \
  F(aoti_torch_dtype_complex64, int32_t())                                             \
  F(aoti_torch_dtype_complex128, int32_t())                                            \
  F(aoti_torch_empty_strided,                                                          \
    int32_t(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype, \
            int32_t device_type, int32_t device_index, AtenTensorOpaque**))            \
  F(aoti_torch_get_data_ptr, int32_t(AtenTensorOpaque*, void**))                       \
  F(aoti_torch_delete_tensor_object, int32_t(AtenTensorOpaque*))

// The stable ABI as of torch 2.11. A uint64_t is a value on an operator's stack.
#define SHMLOADER_IN_STABLE_ABI(F)                                                              \
  F(aoti_torch_layout_strided, int32_t())                                                       \
  F(aoti_torch_dtype_element_size, size_t(int32_t))                                             \
  F(aoti_torch_get_dtype, int32_t(AtenTensorOpaque*, int32_t*))                                 \
  F(aoti_torch_get_dim, int32_t(AtenTensorOpaque*, int64_t*))                                   \
  F(aoti_torch_get_sizes, int32_t(AtenTensorOpaque*, int64_t**))                                \
  F(aoti_torch_get_strides, int32_t(AtenTensorOpaque*, int64_t**))                              \
  F(aoti_torch_get_storage_size, int32_t(AtenTensorOpaque*, int64_t*))                          \
  F(aoti_torch_get_storage_offset, int32_t(AtenTensorOpaque*, int64_t*))                        \
  F(torch_get_const_data_ptr, int32_t(AtenTensorOpaque*, const void**))                         \
  F(torch_from_blob,                                                                            \
    int32_t(void* data, int64_t rank, const int64_t* sizes, const int64_t* strides,             \
            int64_t offset, int32_t dtype, int32_t device_type, int32_t device_index,           \
            AtenTensorOpaque**, int32_t layout, const uint8_t* metadata, int64_t metadata_size, \
            void (*deleter)(void* data, void* context), void* context))                         \
  F(torch_new_list_reserve_size, int32_t(size_t, StableListOpaque**))                           \
  F(torch_list_size, int32_t(StableListOpaque*, size_t*))                                       \
  F(torch_list_get_item, int32_t(StableListOpaque*, size_t, uint64_t*))                         \
  F(torch_list_push_back, int32_t(StableListOpaque*, uint64_t))                                 \
  F(torch_delete_list, int32_t(StableListOpaque*))                                              \
  F(torch_parallel_for, int32_t(int64_t first, int64_t end, int64_t grain,                      \
                                void (*)(int64_t, int64_t, void*), void* context))              \
  F(aoti_torch_library_init_def,                                                                \
    int32_t(const char* name, const char* file, uint32_t line, TorchLibraryOpaque**))           \
  F(aoti_torch_library_init_impl, int32_t(const char* name, const char* key, const char* file,  \
                                          uint32_t line, TorchLibraryOpaque**))                 \
  F(aoti_torch_library_def, int32_t(TorchLibraryOpaque*, const char* schema))                   \
  F(torch_library_impl, int32_t(TorchLibraryOpaque*, const char* name,                          \
                                void (*)(uint64_t*, uint64_t, uint64_t), uint64_t abi_version))

namespace shmloader::libtorch {

template <class Function>
using Pointer = Function*;

#define SHMLOADER_DECLARE(name, ...) inline Pointer<__VA_ARGS__> name = nullptr;
SHMLOADER_IN_EVERY_TORCH(SHMLOADER_DECLARE)
SHMLOADER_IN_STABLE_ABI(SHMLOADER_DECLARE)
#undef SHMLOADER_DECLARE

// These set the two groups of pointers, or throw. `path` is a loaded library that links to
// LibTorch.
void load(const char* path);
void load_stable_abi();

// A symbol as LibTorch itself would find it, or null.
void* find(const char* name);

}  // namespace shmloader::libtorch
