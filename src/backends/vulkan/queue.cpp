#include "backends/vulkan/queue.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace lanewise::vulkan {
namespace {

struct Scope {
  VkPipelineStageFlags stages;
  VkAccessFlags reads;
  VkAccessFlags writes;
};

constexpr Scope kOurs{VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
                      VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT,
                      VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT};
constexpr Scope kAnyones{VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT,
                         VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_HOST_READ_BIT,
                         VK_ACCESS_MEMORY_WRITE_BIT};

void add_barrier(const Api& vk, VkCommandBuffer commands, Scope before, Scope after) {
  auto barrier = blank<VkMemoryBarrier>(VK_STRUCTURE_TYPE_MEMORY_BARRIER);
  barrier.srcAccessMask = before.writes;
  barrier.dstAccessMask = after.reads | after.writes;
  // A submission already follows the host's writes.
  vk.CmdPipelineBarrier(commands, before.stages & ~VK_PIPELINE_STAGE_HOST_BIT, after.stages, 0, 1,
                        &barrier, 0, nullptr, 0, nullptr);
}

}  // namespace

void add_barrier(const Api& vk, VkCommandBuffer commands) {
  add_barrier(vk, commands, kOurs, kOurs);
}

Queue::Queue(const Context& context) : context_(context) {
  auto info = blank<VkCommandPoolCreateInfo>(VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
  info.flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
  info.queueFamilyIndex = context.queue_family;
  check(context.vk.CreateCommandPool(context.device, &info, nullptr, &pool_), "opening the queue");
}

Queue::~Queue() {
  for (const auto& batch : batches_)
    context_.vk.DestroyFence(context_.device, batch->fence, nullptr);
  context_.vk.DestroyCommandPool(context_.device, pool_, nullptr);
}

std::shared_ptr<Queue::Batch> Queue::unused_batch() {
  // The host may run this many batches ahead of the device before it waits.
  constexpr size_t kMaxAhead = 64;
  const Api& vk = context_.vk;
  if (running_.size() >= kMaxAhead) wait(running_.front());
  ended();
  for (const std::shared_ptr<Batch>& batch : batches_) {
    if (batch.use_count() > 1) continue;
    check(vk.ResetFences(context_.device, 1, &batch->fence), "starting a batch");
    return batch;
  }
  Batch batch;
  auto commands =
      blank<VkCommandBufferAllocateInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO);
  commands.commandPool = pool_;
  commands.commandBufferCount = 1;
  check(vk.AllocateCommandBuffers(context_.device, &commands, &batch.commands), "starting a batch");
  const auto fence = blank<VkFenceCreateInfo>(VK_STRUCTURE_TYPE_FENCE_CREATE_INFO);
  check(vk.CreateFence(context_.device, &fence, nullptr, &batch.fence), "starting a batch");
  return batches_.emplace_back(std::make_shared<Batch>(batch));
}

VkCommandBuffer Queue::next_commands() {
  check(failure_, "an earlier submission");
  if (open_) {
    add_barrier(context_.vk, open_->commands);
    return open_->commands;
  }
  const std::shared_ptr<Batch> batch = unused_batch();
  auto info = blank<VkCommandBufferBeginInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
  info.flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
  check(context_.vk.BeginCommandBuffer(batch->commands, &info), "starting a batch");
  add_barrier(context_.vk, batch->commands, kAnyones, kOurs);
  batch->number = ++last_;
  open_ = batch;
  return open_->commands;
}

void Queue::count_call(uint64_t workgroups) {
  // In workgroups: a call's barrier, and about ten microseconds of a large GPU.
  constexpr uint64_t kCallCost = 32;
  constexpr uint64_t kWorthASubmission = 2048;
  open_cost_ += kCallCost + workgroups;
  if (open_cost_ >= kWorthASubmission) flush();
}

Queue::Submitted Queue::flush() {
  check(failure_, "an earlier submission");
  if (open_) {
    const Submitted batch = std::move(open_);
    open_cost_ = 0;
    add_barrier(context_.vk, batch->commands, kOurs, kAnyones);
    failure_ = context_.vk.EndCommandBuffer(batch->commands);
    check(failure_, "recording work");
    auto info = blank<VkSubmitInfo>(VK_STRUCTURE_TYPE_SUBMIT_INFO);
    info.commandBufferCount = 1;
    info.pCommandBuffers = &batch->commands;
    std::unique_lock<std::mutex> lock;
    if (context_.queue_mutex != nullptr) lock = std::unique_lock(*context_.queue_mutex);
    failure_ = context_.vk.QueueSubmit(context_.queue, 1, &info, batch->fence);
    check(failure_, "submitting work");
    running_.push_back(batch);
  }
  return last_submitted();
}

void Queue::wait(const Submitted& batch) const {
  using Clock = std::chrono::steady_clock;
  if (!batch) return;
  // Waking from a sleep takes as long as many a kernel does. A CPU needs its cores for the work.
  const Clock::time_point until =
      Clock::now() + std::chrono::milliseconds(context_.is_cpu() ? 0 : 5);
  VkResult result = VK_NOT_READY;
  while (result == VK_NOT_READY && Clock::now() < until) {
    result = context_.vk.GetFenceStatus(context_.device, batch->fence);
  }
  while (result > VK_SUCCESS) {
    result = context_.vk.WaitForFences(context_.device, 1, &batch->fence, VK_TRUE, UINT64_MAX);
  }
  check(result, "waiting for the device");
}

uint64_t Queue::ended() noexcept {
  while (!running_.empty() &&
         context_.vk.GetFenceStatus(context_.device, running_.front()->fence) == VK_SUCCESS) {
    ended_ = running_.front()->number;
    running_.pop_front();
  }
  return ended_;
}

}  // namespace lanewise::vulkan
