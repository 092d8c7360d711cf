#include "memory/copy.h"

#include <cstdint>
#include <cstring>

#include "memory/region.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shmloader {
namespace {

#ifdef __x86_64__
__attribute__((target("avx2"))) void stream(char* to, const char* from, size_t size) {
  constexpr size_t kLine = 64;
  size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
  std::memcpy(to, from, done);
  for (; done + kLine <= size; done += kLine) {
    const auto* source = reinterpret_cast<const __m256i*>(from + done);
    auto* target = reinterpret_cast<__m256i*>(to + done);
    const __m256i low = _mm256_loadu_si256(source), high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(target, low);
    _mm256_stream_si256(target + 1, high);
  }
  std::memcpy(to + done, from + done, size - done);
  _mm_sfence();  // The store that publishes the span does not order streaming stores.
}
#endif

}  // namespace

void copy_bytes(char* to, const char* from, size_t size, [[maybe_unused]] size_t total_size) {
#ifdef __x86_64__
  static const bool has_avx2 = __builtin_cpu_supports("avx2");
  if (total_size >= 4 * kMiB && size >= 8192 && has_avx2) return stream(to, from, size);
#endif
  if (size != 0) std::memcpy(to, from, size);
}

}  // namespace shmloader
