#include "backends/vulkan/api.h"

#include <algorithm>
#include <optional>

#include "codegen/dialect.h"
#include "core/library.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::vulkan {
namespace {

constexpr std::string_view kAdvice =
    "install Vulkan's loader and a driver (on Debian, libvulkan1 and mesa-vulkan-drivers)";

PFN_vkGetInstanceProcAddr system_loader() {
  static const auto loader = [] {
    PFN_vkGetInstanceProcAddr found = nullptr;
    // Linux's; Android's; the SDK's on a Mac; and MoltenVK itself, which needs no loader.
    Library({"libvulkan.so.1", "libvulkan.so", "libvulkan.1.dylib", "libMoltenVK.dylib"}, kAdvice)
        .bind(found, "vkGetInstanceProcAddr");
    return found;
  }();
  return loader;
}

// The loader hides a driver that has only a part of Vulkan, as MoltenVK does, unless the instance
// has the first extension. Such a device must then be created with the second.
constexpr const char* kListsPortable = "VK_KHR_portability_enumeration";
constexpr const char* kIsPortable = "VK_KHR_portability_subset";

/// `list` is one of Vulkan's two functions that enumerate extensions.
template <class List, class... Of>
bool has_extension(std::string_view name, List list, Of... of) {
  uint32_t count = 0;
  check(list(of..., nullptr, &count, nullptr), "listing the extensions");
  std::vector<VkExtensionProperties> all(count);
  check(list(of..., nullptr, &count, all.data()), "listing the extensions");
  return std::ranges::any_of(all, [&](const auto& each) { return name == each.extensionName; });
}

VkInstance own_instance() {
  static const VkInstance instance = [] {
    auto application = blank<VkApplicationInfo>(VK_STRUCTURE_TYPE_APPLICATION_INFO);
    application.pEngineName = "lanewise";
    application.apiVersion = kApiVersion;
    auto info = blank<VkInstanceCreateInfo>(VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO);
    info.pApplicationInfo = &application;
    const auto list = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
        system_loader()(VK_NULL_HANDLE, "vkEnumerateInstanceExtensionProperties"));
    if (has_extension(kListsPortable, list)) {
      info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
      info.enabledExtensionCount = 1;
      info.ppEnabledExtensionNames = &kListsPortable;
    }
    VkInstance created = VK_NULL_HANDLE;
    const VkResult result = reinterpret_cast<PFN_vkCreateInstance>(
        system_loader()(VK_NULL_HANDLE, "vkCreateInstance"))(&info, nullptr, &created);
    if (result != VK_SUCCESS) {
      throw DeviceError(text("no Vulkan driver started (error ", int{result}, "); ", kAdvice));
    }
    return created;
  }();
  return instance;
}

VkPhysicalDeviceProperties properties_of(const Api& vk, VkPhysicalDevice device) {
  VkPhysicalDeviceProperties properties{};
  vk.GetPhysicalDeviceProperties(device, &properties);
  return properties;
}

std::vector<VkQueueFamilyProperties> families_of(const Api& vk, VkPhysicalDevice device) {
  uint32_t count = 0;
  vk.GetPhysicalDeviceQueueFamilyProperties(device, &count, nullptr);
  std::vector<VkQueueFamilyProperties> families(count);
  vk.GetPhysicalDeviceQueueFamilyProperties(device, &count, families.data());
  return families;
}

bool can_compute(const VkQueueFamilyProperties& family) {
  return (family.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0;
}

/// Such as "Some GPU lacks shaderInt64".
std::optional<std::string> shortcoming(const VkPhysicalDeviceProperties& device,
                                       const Features& features) {
  std::vector<std::string> missing;
  if (device.apiVersion < kApiVersion) missing.emplace_back("Vulkan 1.2");
  if (!features.bufferDeviceAddress) missing.emplace_back("the feature bufferDeviceAddress");
  if (!features.shaderInt64) missing.emplace_back("the feature shaderInt64");
  if (std::min(device.limits.maxComputeWorkGroupInvocations,
               device.limits.maxComputeWorkGroupSize[0]) < kWorkgroup) {
    missing.push_back(text("workgroups of ", kWorkgroup, " threads"));
  }
  if (missing.empty()) return {};
  return text(device.deviceName, " lacks ", join(missing, " and "));
}

struct FeatureChain {
  VkPhysicalDeviceVulkan12Features v12 = blank<VkPhysicalDeviceVulkan12Features>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  VkPhysicalDeviceVulkan11Features v11 = blank<VkPhysicalDeviceVulkan11Features>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12);
  VkPhysicalDeviceFeatures2 core =
      blank<VkPhysicalDeviceFeatures2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11);
};

std::vector<VkPhysicalDevice> find_devices() {
  const Api vk(own_instance(), nullptr);
  uint32_t count = 0;
  // The loader reports drivers without a device as a failure.
  if (vk.EnumeratePhysicalDevices(own_instance(), &count, nullptr) != VK_SUCCESS || count == 0) {
    throw DeviceError(text("no Vulkan driver found a device; ", kAdvice));
  }
  std::vector<VkPhysicalDevice> found(count);
  check(vk.EnumeratePhysicalDevices(own_instance(), &count, found.data()), "listing the devices");
  std::vector<std::string> reasons;
  std::erase_if(found, [&](VkPhysicalDevice device) {
    const auto reason =
        shortcoming(properties_of(vk, device), supported_features(own_instance(), device));
    if (reason) reasons.push_back(*reason);
    return reason.has_value();
  });
  if (found.empty()) throw DeviceError(join(reasons, "; "));
  std::ranges::stable_sort(found, {}, [&](VkPhysicalDevice device) {
    const VkPhysicalDeviceType type = properties_of(vk, device).deviceType;
    return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 0
           : type == VK_PHYSICAL_DEVICE_TYPE_CPU        ? 2
                                                        : 1;
  });
  return found;
}

DeviceInfo complete(const DeviceInfo& info) {
  const auto require = [](const void* handle, std::string_view name) {
    if (handle == nullptr) throw ValueError(text("vulkan: ", name, " is null"));
  };
  require(info.instance, "instance");
  require(info.physical_device, "physical_device");
  require(info.device, "device");
  require(info.queue, "queue");
  return info;
}

}  // namespace

Api::Api(VkInstance instance, PFN_vkGetInstanceProcAddr loader) {
  if (loader == nullptr) loader = system_loader();
  const auto find = [&](const char* name) {
    if (const PFN_vkVoidFunction found = loader(instance, name)) return found;
    throw DeviceError(text("vulkan: the instance lacks ", name, "; it needs Vulkan 1.2"));
  };
#define LANEWISE_BIND(name) name = reinterpret_cast<PFN_vk##name>(find("vk" #name));
  LANEWISE_VULKAN_FUNCTIONS(LANEWISE_BIND)
#undef LANEWISE_BIND
}

void check(VkResult result, std::string_view doing) {
  if (result >= VK_SUCCESS) return;
  const std::string failed = text("vulkan: ", doing, " failed: ");
  switch (result) {
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: throw OutOfMemory(failed + "the device is out of memory");
    case VK_ERROR_OUT_OF_HOST_MEMORY: throw OutOfMemory(failed + "the host is out of memory");
    case VK_ERROR_TOO_MANY_OBJECTS: throw OutOfMemory(failed + "the driver allows no more objects");
    case VK_ERROR_DEVICE_LOST: throw DeviceError(failed + "the device is lost");
    default: throw DeviceError(text(failed, "VkResult ", int{result}));
  }
}

void Features::enable(VkPhysicalDeviceFeatures& core, VkPhysicalDeviceVulkan11Features& v11,
                      VkPhysicalDeviceVulkan12Features& v12) const {
  if (bufferDeviceAddress) v12.bufferDeviceAddress = VK_TRUE;
  if (shaderInt64) core.shaderInt64 = VK_TRUE;
  if (shaderFloat64) core.shaderFloat64 = VK_TRUE;
  if (storageBuffer16BitAccess) v11.storageBuffer16BitAccess = VK_TRUE;
  if (storageBuffer8BitAccess) v12.storageBuffer8BitAccess = VK_TRUE;
}

Features supported_features(VkInstance instance, VkPhysicalDevice physical_device,
                            PFN_vkGetInstanceProcAddr loader) {
  if (instance == VK_NULL_HANDLE || physical_device == VK_NULL_HANDLE) {
    throw ValueError("supported_features: needs an instance and a physical device");
  }
  const Api vk(instance, loader);
  FeatureChain has;
  if (properties_of(vk, physical_device).apiVersion >= kApiVersion) {
    vk.GetPhysicalDeviceFeatures2(physical_device, &has.core);
  }
  return {has.v12.bufferDeviceAddress != 0, has.core.features.shaderInt64 != 0,
          has.core.features.shaderFloat64 != 0, has.v11.storageBuffer16BitAccess != 0,
          has.v12.storageBuffer8BitAccess != 0};
}

Context::Context(const DeviceInfo& info)
    : DeviceInfo(complete(info)),
      vk(instance, loader),
      properties(properties_of(vk, physical_device)) {
  if (const auto reason = shortcoming(properties, enabled)) {
    throw DeviceError(text("vulkan: as it was created, ", *reason));
  }
  const std::vector<VkQueueFamilyProperties> families = families_of(vk, physical_device);
  if (queue_family >= families.size() || !can_compute(families[queue_family])) {
    throw ValueError(text("vulkan: queue_family is ", queue_family, ", which cannot compute"));
  }
  v12.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES;
  auto v11 = blank<VkPhysicalDeviceVulkan11Properties>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, &v12);
  auto all =
      blank<VkPhysicalDeviceProperties2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &v11);
  vk.GetPhysicalDeviceProperties2(physical_device, &all);
  vk.GetPhysicalDeviceMemoryProperties(physical_device, &memory);
  properties = all.properties;
  largest_allocation = v11.maxMemoryAllocationSize;
  // Vulkan 1.2 does not say which threads make up a subgroup, and some drivers choose its size by
  // the kernel. These two always take a fixed number of neighbours.
  const bool is_regular =
      v12.driverID == VK_DRIVER_ID_NVIDIA_PROPRIETARY || v12.driverID == VK_DRIVER_ID_MESA_LLVMPIPE;
  if (is_regular && (v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) != 0)
    subgroup = static_cast<int>(v11.subgroupSize);
}

const std::vector<VkPhysicalDevice>& physical_devices() {
  static const std::vector<VkPhysicalDevice> found = find_devices();
  return found;
}

DeviceInfo open_device(VkPhysicalDevice physical_device) {
  DeviceInfo info{.instance = own_instance(), .physical_device = physical_device};
  const Api vk(info.instance, nullptr);
  const std::vector<VkQueueFamilyProperties> families = families_of(vk, physical_device);
  info.queue_family = std::ranges::find_if(families, can_compute) - families.begin();
  if (info.queue_family == families.size()) throw DeviceError("vulkan: no queue can compute");
  info.enabled = supported_features(info.instance, physical_device);

  FeatureChain features;
  info.enabled.enable(features.core.features, features.v11, features.v12);
  const float priority = 1;
  auto queue = blank<VkDeviceQueueCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
  queue.queueFamilyIndex = info.queue_family;
  queue.queueCount = 1;
  queue.pQueuePriorities = &priority;
  auto device = blank<VkDeviceCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &features.core);
  device.queueCreateInfoCount = 1;
  device.pQueueCreateInfos = &queue;
  if (has_extension(kIsPortable, vk.EnumerateDeviceExtensionProperties, physical_device)) {
    device.enabledExtensionCount = 1;
    device.ppEnabledExtensionNames = &kIsPortable;
  }
  check(vk.CreateDevice(physical_device, &device, nullptr, &info.device), "opening the device");
  vk.GetDeviceQueue(info.device, info.queue_family, 0, &info.queue);
  return info;
}

}  // namespace lanewise::vulkan
