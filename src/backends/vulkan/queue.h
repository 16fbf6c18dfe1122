// Commands, gathered into batches and submitted in order.
#pragma once

#include <deque>
#include <memory>

#include "backends/vulkan/api.h"

namespace lanewise::vulkan {

/// Makes kernels and copies wait for the earlier ones.
void add_barrier(const Api& vk, VkCommandBuffer commands);

/// One caller at a time, except for `wait`.
class Queue {
 public:
  struct Batch {
    VkCommandBuffer commands = VK_NULL_HANDLE;
    VkFence fence = VK_NULL_HANDLE;
    uint64_t number = 0;
  };
  /// Keeps a batch's fence from being used again. Null stands for work that has ended.
  using Submitted = std::shared_ptr<const Batch>;

  explicit Queue(const Context& context);
  /// All batches must have ended.
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  /// The open batch. What is recorded next follows all earlier work.
  VkCommandBuffer next_commands();
  /// Submits the open batch once it has enough to keep the device busy.
  void count_call(uint64_t workgroups);
  /// Submits the open batch, and gives the last one.
  Submitted flush();
  Submitted last_submitted() const { return running_.empty() ? nullptr : running_.back(); }
  void wait(const Submitted& batch) const;

  /// The number of the last batch, open or not.
  uint64_t last() const { return last_; }
  /// Every batch up to this number has ended.
  uint64_t ended() noexcept;

 private:
  std::shared_ptr<Batch> unused_batch();

  const Context& context_;
  VkCommandPool pool_ = VK_NULL_HANDLE;
  std::vector<std::shared_ptr<Batch>> batches_;
  std::shared_ptr<Batch> open_;
  std::deque<Submitted> running_;
  uint64_t last_ = 0;
  uint64_t ended_ = 0;
  uint64_t open_cost_ = 0;
  /// After a batch has been lost, no later result can be trusted.
  VkResult failure_ = VK_SUCCESS;
};

}  // namespace lanewise::vulkan
