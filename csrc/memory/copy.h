// Copying of large runs of bytes.
#pragma once

#include <cstddef>

namespace shmloader {

// Copies `size` bytes as a part of `total_size`. A total too large for the cache is written with
// streaming stores, which spare the CPU from reading the destination first.
void copy_bytes(char* to, const char* from, size_t size, size_t total_size);

}  // namespace shmloader
