// Random warps of random images, in memory that ends where the pixels do. Every instruction set
// must give the portable kernels' bytes.
#include <limits>
#include <random>

#include "image/warp.h"
#include "require.h"

namespace {

using namespace shmloader::image;
using Bytes = std::vector<uint8_t>;

int32_t between(int32_t least, int32_t most) {
  static std::mt19937 generator(0);
  return least + static_cast<int32_t>(generator() % static_cast<uint32_t>(most - least + 1));
}

int32_t any_side() { return between(1, between(0, 9) == 0 ? 300 : between(0, 3) == 0 ? 4 : 30); }

std::array<double, 6> any_matrix() {
  using Limits = std::numeric_limits<double>;
  const double extremes[] = {1e300, -1e300, 3e9, -3e9, Limits::infinity(), Limits::quiet_NaN()};
  std::array<double, 6> matrix = {1, 0, 0, 0, 1, 0};
  for (int i = 0; i < 6; ++i) {
    if (between(0, 2) == 0) matrix[i] = between(-12, 12) / 10.0;
    if (i % 3 == 2 && between(0, 1) == 0) matrix[i] += between(-20, 20);
    if (between(0, 99) == 0) matrix[i] = extremes[between(0, 5)];
  }
  return matrix;
}

// The fourth byte of a colour pixel means nothing.
Bytes visible(Bytes bytes, int32_t step) {
  for (size_t i = 3; step == 4 && i < bytes.size(); i += 4) bytes[i] = 0;
  return bytes;
}

void warp_kernels_agree() {
  const int32_t height = any_side(), width = any_side(), step = between(0, 2) == 0 ? 1 : 4;
  const int32_t unit = between(0, 1) ? 1 : between(0, 1) ? 5 : 255;
  Bytes pixels(height * width * step);
  for (uint8_t& byte : pixels) byte = static_cast<uint8_t>(between(0, 255 / unit) * unit);
  const PackedImage source{pixels.data(), height, width, step};
  const Warp warp{any_side(), any_side(), any_matrix(), between(0, 1) == 1, {9, 99, 199, 255}};
  const auto results = [&](const WarpKernels& kernels, uint8_t unwritten) {
    Bytes warped(warp.height * warp.width * step, unwritten), smoothed(pixels.size(), unwritten);
    kernels.warp(source, warp, warped.data());
    kernels.smooth(source, smoothed.data());
    return std::pair(visible(warped, step), visible(smoothed, step));
  };
  const auto wanted = results(*available_warp_kernels().back(), 0);
  for (const WarpKernels* kernels : available_warp_kernels()) {
    REQUIRE(results(*kernels, 255) == wanted);
  }
}

}  // namespace

void warps_agree() {
  for (int round = 0; round < 3000; ++round) warp_kernels_agree();
  for (const WarpKernels* kernels : available_warp_kernels()) {
    std::printf("warp kernels: %s passed\n", kernels->name);
  }
}
