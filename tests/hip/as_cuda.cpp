// A registry in which HIP serves the devices named "cuda", so that PyTorch's tensors, streams and
// graphs on an NVIDIA GPU reach it.
#include <array>

#include "core/backend.h"

namespace lanewise {

extern const Backend kCpuBackend, kCudaBackend, kHipBackend;

std::span<const Backend* const> backends() {
  static const Backend as_cuda = [] {
    Backend backend = kCudaBackend;
    backend.count = kHipBackend.count;
    backend.open = kHipBackend.open;
    return backend;
  }();
  static const std::array all{&kCpuBackend, &as_cuda, &kHipBackend};
  return all;
}

}  // namespace lanewise
