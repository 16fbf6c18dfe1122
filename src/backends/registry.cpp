#include <array>

#include "core/backend.h"

namespace lanewise {

extern const Backend kCpuBackend, kCudaBackend, kHipBackend, kMetalBackend, kSyclBackend,
    kVulkanBackend;

std::span<const Backend* const> backends() {
  static constexpr std::array all{&kCpuBackend,   &kCudaBackend, &kHipBackend,
                                  &kMetalBackend, &kSyclBackend, &kVulkanBackend};
  return all;
}

}  // namespace lanewise
