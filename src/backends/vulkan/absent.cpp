// The back end in a build without Vulkan: it has no devices, but can still print its source.
#include "backends/vulkan/dialect.h"
#include "core/backend.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

int refuse() {
  throw DeviceError(
      "this build has no Vulkan back end; install Vulkan's headers and glslang (on Debian, "
      "libvulkan-dev, glslang-dev and spirv-tools), then build again");
}

}  // namespace

extern const Backend kVulkanBackend{"vulkan", vulkan::kDlpackType, refuse, nullptr, vulkan::emit};

}  // namespace lanewise
