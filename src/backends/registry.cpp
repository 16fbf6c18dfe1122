#include <array>

#include "core/backend.h"

namespace lanewise {

extern const Backend kCpuBackend, kCudaBackend;

std::span<const Backend* const> backends() {
  static constexpr std::array all{&kCpuBackend, &kCudaBackend};
  return all;
}

}  // namespace lanewise
