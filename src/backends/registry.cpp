#include <array>

#include "core/backend.h"

namespace lanewise {

extern const Backend kCpuBackend, kCudaBackend, kHipBackend, kVulkanBackend;

std::span<const Backend* const> backends() {
  static constexpr std::array all{&kCpuBackend, &kCudaBackend, &kHipBackend, &kVulkanBackend};
  return all;
}

}  // namespace lanewise
