// Stands between lanewise and the driver: notes its commands, and makes the driver worse on demand.
#pragma once

#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>

struct Spy {
  /// A letter for each command: Barrier, Update, Pipeline, Dispatch, Submission.
  std::string commands;
  int pipelines = 0;
  int destroyed_pipelines = 0;
  int allocations = 0;
  uint32_t widest_dispatch = 0;
  std::function<void()> on_submit = [] {};

  uint32_t most_workgroups = UINT32_MAX;
  int most_allocations = 4096;
  bool is_lost = false;
  bool poses_as_gpu = false;
};

inline Spy spy;

inline PFN_vkVoidFunction spying_loader(VkInstance instance, const char* name) {
  // The cast gives a generic lambda the function's own parameters.
#define SPY(function, ...) \
  { #function, reinterpret_cast < PFN_vkVoidFunction>(static_cast <PFN_##function>(__VA_ARGS__)) }
  static const std::map<std::string, PFN_vkVoidFunction> replaced{
      SPY(vkCmdPipelineBarrier,
          [](auto... all) {
            spy.commands += 'B';
            vkCmdPipelineBarrier(all...);
          }),
      SPY(vkCmdUpdateBuffer,
          [](auto... all) {
            spy.commands += 'U';
            vkCmdUpdateBuffer(all...);
          }),
      SPY(vkCmdBindPipeline,
          [](auto... all) {
            spy.commands += 'P';
            vkCmdBindPipeline(all...);
          }),
      SPY(vkCmdDispatch,
          [](VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
            spy.commands += 'D';
            spy.widest_dispatch = std::max(spy.widest_dispatch, x);
            vkCmdDispatch(commands, x, y, z);
          }),
      SPY(vkQueueSubmit,
          [](auto... all) {
            spy.commands += 'S';
            spy.on_submit();
            return spy.is_lost ? VK_ERROR_DEVICE_LOST : vkQueueSubmit(all...);
          }),
      SPY(vkCreateComputePipelines,
          [](auto... all) {
            ++spy.pipelines;
            return vkCreateComputePipelines(all...);
          }),
      SPY(vkDestroyPipeline,
          [](auto... all) {
            ++spy.destroyed_pipelines;
            vkDestroyPipeline(all...);
          }),
      SPY(vkAllocateMemory,
          [](auto... all) {
            if (spy.allocations >= spy.most_allocations) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
            ++spy.allocations;
            return vkAllocateMemory(all...);
          }),
      SPY(vkFreeMemory,
          [](VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* allocator) {
            spy.allocations -= memory != VK_NULL_HANDLE ? 1 : 0;
            vkFreeMemory(device, memory, allocator);
          }),
      SPY(vkGetPhysicalDeviceProperties2,
          [](VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
            vkGetPhysicalDeviceProperties2(device, all);
            uint32_t& limit = all->properties.limits.maxComputeWorkGroupCount[0];
            limit = std::min(limit, spy.most_workgroups);
            if (spy.poses_as_gpu) all->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
          }),
  };
#undef SPY
  const auto found = replaced.find(name);
  return found != replaced.end() ? found->second : vkGetInstanceProcAddr(instance, name);
}
