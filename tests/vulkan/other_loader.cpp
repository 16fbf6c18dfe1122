// Poses as another system's loader, named FILE_NAME, in front of this system's. It keeps the rules
// of the two portability extensions: a Mac's loader has the instance's, and a Mac's device the
// other.
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <string_view>

extern "C" {
int opened_devices = 0;
}

namespace {

constexpr std::string_view kFile = FILE_NAME;
constexpr std::string_view kOfInstance =
    kFile == "libvulkan.1.dylib" ? "VK_KHR_portability_enumeration" : "";
constexpr std::string_view kOfDevice = kFile.ends_with(".dylib") ? "VK_KHR_portability_subset" : "";

template <class Function>
Function real(const char* name) {
  return reinterpret_cast<Function>(dlsym(dlopen("libvulkan.so.1", RTLD_NOW), name));
}

VkResult list(std::string_view extension, uint32_t* count, VkExtensionProperties* into) {
  *count = extension.empty() ? 0 : 1;
  if (into != nullptr && *count > 0) extension.copy(into->extensionName, extension.size());
  return VK_SUCCESS;
}

/// Whether just that extension is asked for. It is taken out, for the real loader.
template <class Info>
bool take(std::string_view extension, Info& info) {
  const uint32_t count = info.enabledExtensionCount;
  info.enabledExtensionCount = 0;
  return extension.empty() ? count == 0
                           : count == 1 && extension == info.ppEnabledExtensionNames[0];
}

VkResult list_for_instance(const char*, uint32_t* count, VkExtensionProperties* into) {
  return list(kOfInstance, count, into);
}

VkResult list_for_device(VkPhysicalDevice, const char*, uint32_t* count,
                         VkExtensionProperties* into) {
  return list(kOfDevice, count, into);
}

VkResult create_instance(const VkInstanceCreateInfo* given, const VkAllocationCallbacks* allocator,
                         VkInstance* instance) {
  VkInstanceCreateInfo info = *given;
  const bool lists_portable = info.flags == VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
  if (!take(kOfInstance, info) || lists_portable == kOfInstance.empty())
    return VK_ERROR_INCOMPATIBLE_DRIVER;
  info.flags = 0;
  return real<PFN_vkCreateInstance>("vkCreateInstance")(&info, allocator, instance);
}

VkResult create_device(VkPhysicalDevice physical, const VkDeviceCreateInfo* given,
                       const VkAllocationCallbacks* allocator, VkDevice* device) {
  VkDeviceCreateInfo info = *given;
  if (!take(kOfDevice, info)) return VK_ERROR_EXTENSION_NOT_PRESENT;
  ++opened_devices;
  return real<PFN_vkCreateDevice>("vkCreateDevice")(physical, &info, allocator, device);
}

}  // namespace

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* pName) {
  const auto any = [](auto* function) { return reinterpret_cast<PFN_vkVoidFunction>(function); };
  const std::string_view name = pName;
  if (name == "vkEnumerateInstanceExtensionProperties") return any(list_for_instance);
  if (name == "vkEnumerateDeviceExtensionProperties") return any(list_for_device);
  if (name == "vkCreateInstance") return any(create_instance);
  if (name == "vkCreateDevice") return any(create_device);
  return real<PFN_vkGetInstanceProcAddr>("vkGetInstanceProcAddr")(instance, pName);
}
