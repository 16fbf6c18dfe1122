// The back end of a build without Vulkan's headers or glslang. It only says so.
#include "core/backend.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

template <class Result, class... Arguments>
Result refuse(Arguments... /*unused*/) {
  throw DeviceError(
      "this build has no Vulkan back end; install Vulkan's headers and glslang (on Debian, "
      "libvulkan-dev, glslang-dev and spirv-tools), then build again");
}

}  // namespace

extern const Backend kVulkanBackend{"vulkan", 12, refuse, refuse, refuse};

}  // namespace lanewise
