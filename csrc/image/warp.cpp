// The warps in plain C++.
#define WARP_TARGET
#include "image/warp_loops.h"

namespace shmloader::image {

std::vector<const WarpKernels*> available_warp_kernels() {
  static constexpr WarpKernels kPortable = {"portable", warp_image<Scalars>, smooth_image};
  std::vector<const WarpKernels*> found;
  for (const WarpKernels* kernels : {avx2_warp_kernels(), neon_warp_kernels(), &kPortable}) {
    if (kernels != nullptr) found.push_back(kernels);
  }
  return found;
}

}  // namespace shmloader::image
