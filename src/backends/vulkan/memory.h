// Device memory: buffers, the small tensors that share them, and the way from an address to both.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <span>

#include "backends/vulkan/queue.h"

namespace lanewise::vulkan {

using Address = VkDeviceAddress;

inline Address address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
Address address_of(const Context& context, VkBuffer buffer);

/// A buffer with an allocation of its own.
class Buffer {
 public:
  enum class Place : uint8_t { Device, Host };

  Buffer(const Context& context, VkDeviceSize bytes, Place place);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  VkBuffer handle = VK_NULL_HANDLE;
  const VkDeviceSize bytes;
  /// Only on the host.
  std::byte* mapped = nullptr;

 private:
  explicit Buffer(const Context& context, VkDeviceSize bytes) : bytes(bytes), context_(context) {}

  const Context& context_;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
};

/// Cuts large allocations into pieces, since a driver may allow only 4,096.
class Heap {
 public:
  explicit Heap(const Context& context) : context_(context) {}

  Address take(VkDeviceSize bytes);
  void give_back(Address address, VkDeviceSize bytes);
  BufferOffset locate(Address address) const;

 private:
  void add_gap(Address address, VkDeviceSize bytes);
  VkDeviceSize remove_gap(Address address);
  Address add_block(VkDeviceSize bytes);

  const Context& context_;
  std::map<Address, std::unique_ptr<Buffer>> blocks_;
  std::map<Address, VkDeviceSize> gaps_;
  std::set<std::pair<VkDeviceSize, Address>> gaps_by_size_;
};

/// The memory of every tensor on a device. One caller at a time.
class Memory {
 public:
  /// Where its last tensor has gone, a range waits for the work that was queued until then.
  struct Range {
    Address address;
    VkDeviceSize bytes;
    /// The caller's buffer, or null for a piece of the heap.
    VkBuffer borrowed = VK_NULL_HANDLE;
    VkDeviceSize offset = 0;
    std::shared_ptr<void> owner{};
    /// What its tensors share.
    std::weak_ptr<void> users{};
  };
  using Ranges = std::multimap<Address, Range>;

  Memory(const Context& context, Queue& queue) : heap_(context), queue_(queue) {}

  Ranges::iterator allocate(VkDeviceSize bytes);
  Ranges::iterator borrow(Range range);
  void retire(Ranges::iterator range) noexcept;
  /// Frees the retired ranges whose work has ended.
  void reclaim() noexcept;

  /// Throws unless all the bytes lie in one live range.
  BufferOffset locate(Address address, VkDeviceSize bytes) const;
  /// Adds the users of each live range into which one of the words points.
  void find_users(std::span<const uint64_t> words,
                  std::set<std::shared_ptr<const void>>& users) const;

 private:
  const Range* find(Address address, VkDeviceSize bytes) const;
  void drain();

  Heap heap_;
  Queue& queue_;
  Ranges allocated_;
  Ranges borrowed_;
  VkDeviceSize longest_borrowed_ = 0;
  /// Each with the batch that it waits for.
  std::deque<std::pair<uint64_t, Range>> retired_;
  VkDeviceSize retired_bytes_ = 0;
};

}  // namespace lanewise::vulkan
