// vulkan_compile < SOURCES: builds a pipeline of each source, as the back end does, and prints the
// device's name and their count. A NUL ends each source. It needs no memory and runs nothing, so
// RADV's null device serves.
#include <iostream>
#include <string>

#include "backends/vulkan/compiler.h"
#include "backends/vulkan/dialect.h"

using namespace lanewise::vulkan;

int main() {
  try {
    const Context context(open_device(physical_devices().front()));
    const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0, kLeastPushBytes};
    auto info = blank<VkPipelineLayoutCreateInfo>(VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO);
    info.pushConstantRangeCount = 1;
    info.pPushConstantRanges = &range;
    VkPipelineLayout layout = VK_NULL_HANDLE;
    check(context.vk.CreatePipelineLayout(context.device, &info, nullptr, &layout), "a layout");

    int built = 0;
    for (std::string source; std::getline(std::cin, source, '\0'); ++built) {
      make_pipeline(context, layout, source);
    }
    std::cout << context.properties.deviceName << ": " << built << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
