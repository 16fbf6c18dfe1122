// Vulkan's functions, loaded at run time, and what is known of a device.
#pragma once

#include <string_view>
#include <vector>

#include "lanewise/vulkan.h"

namespace lanewise::vulkan {

// clang-format off
#define LANEWISE_VULKAN_FUNCTIONS(X)                                                               \
  X(EnumeratePhysicalDevices) X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2)       \
  X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties)                               \
  X(GetPhysicalDeviceQueueFamilyProperties) X(EnumerateDeviceExtensionProperties)                  \
  X(CreateDevice) X(GetDeviceQueue)                                                                \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress)        \
  X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory)                                 \
  X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout)    \
  X(CreateComputePipelines) X(DestroyPipeline)                                                     \
  X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) X(BeginCommandBuffer)       \
  X(EndCommandBuffer) X(QueueSubmit)                                                               \
  X(CreateFence) X(DestroyFence) X(ResetFences) X(GetFenceStatus) X(WaitForFences)                 \
  X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdPipelineBarrier) X(CmdCopyBuffer)     \
  X(CmdUpdateBuffer)
// clang-format on

struct Api {
  Api(VkInstance instance, PFN_vkGetInstanceProcAddr loader);

#define LANEWISE_MEMBER(name) PFN_vk##name name;
  LANEWISE_VULKAN_FUNCTIONS(LANEWISE_MEMBER)
#undef LANEWISE_MEMBER
};

/// A zeroed structure of Vulkan's.
template <class Structure>
Structure blank(VkStructureType type, void* next = nullptr) {
  Structure structure{};
  structure.sType = type;
  structure.pNext = next;
  return structure;
}

/// Throws a DeviceError or an OutOfMemory that says what was being done.
void check(VkResult result, std::string_view doing);

/// An open device that has what lanewise needs.
struct Context : DeviceInfo {
  explicit Context(const DeviceInfo& info);

  Api vk;
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceVulkan12Properties v12{};
  VkPhysicalDeviceMemoryProperties memory{};
  VkDeviceSize largest_allocation = 0;
  /// How many neighbouring threads are sure to be able to shuffle.
  int subgroup = 1;

  bool is_cpu() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }
};

/// The system's devices that have what lanewise needs, discrete GPUs first and CPUs last. Throws a
/// DeviceError that says why, if there is none.
const std::vector<VkPhysicalDevice>& physical_devices();

/// Creates a device with every feature that lanewise uses. It is never destroyed.
DeviceInfo open_device(VkPhysicalDevice physical_device);

}  // namespace lanewise::vulkan
