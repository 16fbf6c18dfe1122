// What a Vulkan program has before it meets lanewise: a device, a queue, buffers and commands.
#pragma once

#include <lanewise/vulkan.h>

#include <stdexcept>
#include <string>
#include <vector>

class Application {
 public:
  /// Mapped, so that the host can read and write it.
  struct Buffer {
    VkBuffer handle;
    VkDeviceMemory memory;
    void* data;
  };

  Application() {
    auto about = blank<VkApplicationInfo>(VK_STRUCTURE_TYPE_APPLICATION_INFO);
    about.apiVersion = lanewise::vulkan::kApiVersion;
    auto instance = blank<VkInstanceCreateInfo>(VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO);
    instance.pApplicationInfo = &about;
    check(vkCreateInstance(&instance, nullptr, &info.instance));
    uint32_t count = 1;
    check(vkEnumeratePhysicalDevices(info.instance, &count, &info.physical_device));

    info.enabled = lanewise::vulkan::supported_features(info.instance, info.physical_device);
    open_device();

    auto pool = blank<VkCommandPoolCreateInfo>(VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
    pool.queueFamilyIndex = info.queue_family;
    check(vkCreateCommandPool(info.device, &pool, nullptr, &pool_));
  }

  ~Application() {
    vkDestroyCommandPool(info.device, pool_, nullptr);
    for (const Buffer& buffer : buffers_) {
      vkDestroyBuffer(info.device, buffer.handle, nullptr);
      vkFreeMemory(info.device, buffer.memory, nullptr);
    }
    vkDestroyDevice(info.device, nullptr);
    vkDestroyInstance(info.instance, nullptr);
  }

  Application(const Application&) = delete;
  Application& operator=(const Application&) = delete;

  Buffer make_buffer(VkDeviceSize bytes) {
    Buffer buffer{};
    auto create = blank<VkBufferCreateInfo>(VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
    create.size = bytes;
    create.usage = lanewise::vulkan::kBufferUsage;
    check(vkCreateBuffer(info.device, &create, nullptr, &buffer.handle));

    VkMemoryRequirements needs{};
    vkGetBufferMemoryRequirements(info.device, buffer.handle, &needs);
    auto flags = blank<VkMemoryAllocateFlagsInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO);
    flags.flags = lanewise::vulkan::kMemoryFlags;
    auto allocate = blank<VkMemoryAllocateInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags);
    allocate.allocationSize = needs.size;
    allocate.memoryTypeIndex = mappable_type(needs.memoryTypeBits);
    check(vkAllocateMemory(info.device, &allocate, nullptr, &buffer.memory));
    check(vkBindBufferMemory(info.device, buffer.handle, buffer.memory, 0));
    check(vkMapMemory(info.device, buffer.memory, 0, bytes, 0, &buffer.data));
    return buffers_.emplace_back(buffer);
  }

  VkCommandBuffer begin() {
    auto allocate =
        blank<VkCommandBufferAllocateInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO);
    allocate.commandPool = pool_;
    allocate.commandBufferCount = 1;
    VkCommandBuffer commands = VK_NULL_HANDLE;
    check(vkAllocateCommandBuffers(info.device, &allocate, &commands));
    const auto begin = blank<VkCommandBufferBeginInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
    check(vkBeginCommandBuffer(commands, &begin));
    return commands;
  }

  /// The barrier between the last kernel and whoever reads its results is the application's.
  static void end(VkCommandBuffer commands) {
    auto barrier = blank<VkMemoryBarrier>(VK_STRUCTURE_TYPE_MEMORY_BARRIER);
    barrier.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT;
    barrier.dstAccessMask = VK_ACCESS_HOST_READ_BIT;
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT,
                         0, 1, &barrier, 0, nullptr, 0, nullptr);
    check(vkEndCommandBuffer(commands));
  }

  void run(VkCommandBuffer commands) const {
    auto submit = blank<VkSubmitInfo>(VK_STRUCTURE_TYPE_SUBMIT_INFO);
    submit.commandBufferCount = 1;
    submit.pCommandBuffers = &commands;
    check(vkQueueSubmit(info.queue, 1, &submit, VK_NULL_HANDLE));
    check(vkQueueWaitIdle(info.queue));
  }

  lanewise::vulkan::DeviceInfo info;

 private:
  template <class Structure>
  static Structure blank(VkStructureType type, void* next = nullptr) {
    Structure structure{};
    structure.sType = type;
    structure.pNext = next;
    return structure;
  }

  static void check(VkResult result) {
    if (result < VK_SUCCESS) throw std::runtime_error("VkResult " + std::to_string(result));
  }

  void open_device() {
    auto v12 = blank<VkPhysicalDeviceVulkan12Features>(
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
    auto v11 = blank<VkPhysicalDeviceVulkan11Features>(
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12);
    auto all = blank<VkPhysicalDeviceFeatures2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11);
    info.enabled.enable(all.features, v11, v12);

    uint32_t count = 16;
    std::vector<VkQueueFamilyProperties> families(count);
    vkGetPhysicalDeviceQueueFamilyProperties(info.physical_device, &count, families.data());
    while ((families.at(info.queue_family).queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) {
      ++info.queue_family;
    }
    const float priority = 1;
    auto queue = blank<VkDeviceQueueCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
    queue.queueFamilyIndex = info.queue_family;
    queue.queueCount = 1;
    queue.pQueuePriorities = &priority;
    auto device = blank<VkDeviceCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &all);
    device.queueCreateInfoCount = 1;
    device.pQueueCreateInfos = &queue;
    check(vkCreateDevice(info.physical_device, &device, nullptr, &info.device));
    vkGetDeviceQueue(info.device, info.queue_family, 0, &info.queue);
  }

  uint32_t mappable_type(uint32_t allowed) const {
    constexpr VkMemoryPropertyFlags kWanted =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkPhysicalDeviceMemoryProperties memory{};
    vkGetPhysicalDeviceMemoryProperties(info.physical_device, &memory);
    for (uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
      const VkMemoryPropertyFlags flags = memory.memoryTypes[type].propertyFlags;
      if ((allowed >> type & 1) != 0 && (flags & kWanted) == kWanted) return type;
    }
    throw std::runtime_error("no memory can be mapped");
  }

  VkCommandPool pool_ = VK_NULL_HANDLE;
  std::vector<Buffer> buffers_;
};
