// lanewise inside a Vulkan runtime: on its device and queue, its buffers and its command buffers.
// docs/vulkan.md says who owns which barrier, lock and memory.
#pragma once

#include <vulkan/vulkan_core.h>

#include <memory>
#include <mutex>

#include "lanewise/tensor.h"

namespace lanewise::vulkan {

/// The least version of the instance and the device. No extension is needed.
inline constexpr uint32_t kApiVersion = VK_API_VERSION_1_2;

/// For a tensor's buffer. Kernels need only the address; the transfers serve copies to the host.
inline constexpr VkBufferUsageFlags kBufferUsage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                                                   VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                                   VK_BUFFER_USAGE_TRANSFER_DST_BIT;
/// For its memory, in a VkMemoryAllocateFlagsInfo.
inline constexpr VkMemoryAllocateFlags kMemoryFlags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;

/// The features that lanewise uses, under Vulkan's names.
struct Features {
  /// Required.
  bool bufferDeviceAddress = false;
  bool shaderInt64 = false;
  /// For arithmetic in float64, and for tensors of 2-byte types and of 1-byte types.
  bool shaderFloat64 = false;
  bool storageBuffer16BitAccess = false;
  bool storageBuffer8BitAccess = false;

  /// Turns these on in the structures for vkCreateDevice, and leaves the rest as they are.
  void enable(VkPhysicalDeviceFeatures& core, VkPhysicalDeviceVulkan11Features& v11,
              VkPhysicalDeviceVulkan12Features& v12) const;
};

/// Those that a device has. Without `loader`, functions come from the system's Vulkan loader.
Features supported_features(VkInstance instance, VkPhysicalDevice physical_device,
                            PFN_vkGetInstanceProcAddr loader = nullptr);

struct DeviceInfo {
  VkInstance instance = VK_NULL_HANDLE;
  VkPhysicalDevice physical_device = VK_NULL_HANDLE;
  VkDevice device = VK_NULL_HANDLE;
  /// A queue that can compute, and its family.
  VkQueue queue = VK_NULL_HANDLE;
  uint32_t queue_family = 0;
  /// What `device` was created with.
  Features enabled{};
  /// If given, it is held around each vkQueueSubmit.
  std::mutex* queue_mutex = nullptr;
  /// If given, kernels are compiled through it.
  VkPipelineCache pipeline_cache = VK_NULL_HANDLE;
  PFN_vkGetInstanceProcAddr loader = nullptr;
};

/// The caller's device as a lanewise Device. It must be destroyed before the VkDevice. Once its
/// tensors have gone too, a later one may get the same Device.
class AdoptedDevice {
 public:
  /// Probes the device's arithmetic, which submits to the queue and waits.
  explicit AdoptedDevice(const DeviceInfo& info);
  /// Waits for lanewise's own submissions, and destroys all that it has made on the device.
  ~AdoptedDevice();
  AdoptedDevice(const AdoptedDevice&) = delete;
  AdoptedDevice& operator=(const AdoptedDevice&) = delete;

  operator Device() const { return device_; }

 private:
  Device device_;
};

/// Where a tensor's element 0 lies. The offset counts bytes.
struct BufferOffset {
  VkBuffer buffer = VK_NULL_HANDLE;
  VkDeviceSize offset = 0;
};

/// A view of the caller's buffer. `owner` lives as long as any copy of the tensor does, and until
/// the calls on them have ended.
Tensor tensor(Device device, BufferOffset place, DType dtype, Shape shape, Shape strides = {},
              std::shared_ptr<void> owner = {});

/// For such a view, or for a tensor that lanewise has allocated.
BufferOffset locate(const Tensor& tensor);

/// Submits the calls made on the default stream so far, without waiting for them.
void flush(Device device);

/// As a call's stream, it records the call into the caller's command buffer, which may then be
/// submitted any number of times. It keeps the calls' kernels, tables, scratch and tensors, so it
/// must live until the last such submission has ended. A call on another device is refused.
class Recording {
 public:
  Recording(Device device, VkCommandBuffer commands);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  operator Stream() const { return stream_; }

 private:
  Device device_;
  Stream stream_;
};

/// A stream on which a call is checked and compiled, but not run, whatever its device. It also
/// compiles general kernels, which serve later calls of other sizes: see docs/vulkan.md.
Stream compile_only();

}  // namespace lanewise::vulkan
