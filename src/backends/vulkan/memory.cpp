#include "backends/vulkan/memory.h"

#include <algorithm>

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::vulkan {
namespace {

constexpr VkDeviceSize kBlockBytes = 64 << 20;

/// 256 bytes suit every device's rule for the offset of a storage buffer.
VkDeviceSize padded(VkDeviceSize bytes) {
  return (std::max<VkDeviceSize>(bytes, 1) + 255) / 256 * 256;
}

uint32_t memory_type(const Context& context, uint32_t allowed, Buffer::Place place) {
  constexpr VkMemoryPropertyFlags kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  using Choices = std::array<VkMemoryPropertyFlags, 2>;
  for (const VkMemoryPropertyFlags wanted :
       place == Buffer::Place::Host ? Choices{kMapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, kMapped}
                                    : Choices{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0}) {
    for (uint32_t type = 0; type < context.memory.memoryTypeCount; ++type) {
      const VkMemoryPropertyFlags flags = context.memory.memoryTypes[type].propertyFlags;
      if ((allowed >> type & 1) != 0 && (flags & wanted) == wanted) return type;
    }
  }
  throw DeviceError("vulkan: no type of memory suits a buffer");
}

void check_limit(const Context& context, VkDeviceSize bytes, VkDeviceSize limit) {
  if (bytes <= limit) return;
  throw OutOfMemory(text("vulkan: a tensor of ", bytes, " bytes is past the allocation limit of ",
                         context.properties.deviceName, ", which is ", limit, " bytes"));
}

}  // namespace

Address address_of(const Context& context, VkBuffer buffer) {
  auto info = blank<VkBufferDeviceAddressInfo>(VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO);
  info.buffer = buffer;
  return context.vk.GetBufferDeviceAddress(context.device, &info);
}

// It delegates, so that the destructor runs if a later step throws.
Buffer::Buffer(const Context& context, VkDeviceSize bytes, Place place) : Buffer(context, bytes) {
  const Api& vk = context.vk;
  const std::string doing = text("allocating ", bytes, " bytes");
  check_limit(context, bytes, context.largest_allocation);
  auto info = blank<VkBufferCreateInfo>(VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
  info.size = bytes;
  info.usage = kBufferUsage | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
  VkBuffer created = VK_NULL_HANDLE;
  check(vk.CreateBuffer(context.device, &info, nullptr, &created), doing);
  handle = created;

  VkMemoryRequirements needs{};
  vk.GetBufferMemoryRequirements(context.device, handle, &needs);
  auto flags = blank<VkMemoryAllocateFlagsInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO);
  flags.flags = kMemoryFlags;
  auto wanted = blank<VkMemoryAllocateInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags);
  wanted.allocationSize = needs.size;
  wanted.memoryTypeIndex = memory_type(context, needs.memoryTypeBits, place);
  const uint32_t heap = context.memory.memoryTypes[wanted.memoryTypeIndex].heapIndex;
  check_limit(context, needs.size, context.memory.memoryHeaps[heap].size);
  VkDeviceMemory allocated = VK_NULL_HANDLE;
  check(vk.AllocateMemory(context.device, &wanted, nullptr, &allocated), doing);
  memory_ = allocated;
  check(vk.BindBufferMemory(context.device, handle, memory_, 0), doing);
  if (place == Place::Device) return;
  check(vk.MapMemory(context.device, memory_, 0, bytes, 0, reinterpret_cast<void**>(&mapped)),
        doing);
}

Buffer::~Buffer() {
  context_.vk.DestroyBuffer(context_.device, handle, nullptr);
  context_.vk.FreeMemory(context_.device, memory_, nullptr);
}

void Heap::add_gap(Address address, VkDeviceSize bytes) {
  gaps_.emplace(address, bytes);
  gaps_by_size_.emplace(bytes, address);
}

VkDeviceSize Heap::remove_gap(Address address) {
  const auto gap = gaps_.extract(address);
  if (gap.empty()) return 0;
  gaps_by_size_.erase({gap.mapped(), address});
  return gap.mapped();
}

Address Heap::add_block(VkDeviceSize bytes) {
  auto block = std::make_unique<Buffer>(context_, bytes, Buffer::Place::Device);
  const Address address = address_of(context_, block->handle);
  blocks_.emplace(address, std::move(block));
  add_gap(address, bytes);
  return address;
}

Address Heap::take(VkDeviceSize bytes) {
  const auto best = gaps_by_size_.lower_bound({bytes, 0});
  Address address = best != gaps_by_size_.end() ? best->second : 0;
  if (address == 0 && bytes <= kBlockBytes / 4) {
    try {
      address = add_block(kBlockBytes);
    } catch (const OutOfMemory&) {
      address = 0;  // there may still be room for this one alone
    }
  }
  if (address == 0) address = add_block(bytes);
  const VkDeviceSize gap = remove_gap(address);
  if (gap > bytes) add_gap(address + bytes, gap - bytes);
  return address;
}

void Heap::give_back(Address address, VkDeviceSize bytes) {
  const auto block = std::prev(blocks_.upper_bound(address));
  const VkDeviceSize whole = block->second->bytes;
  if (address + bytes < block->first + whole) bytes += remove_gap(address + bytes);
  if (const auto after = gaps_.lower_bound(address);
      address > block->first && after != gaps_.begin()) {
    const auto [start, length] = *std::prev(after);
    if (start + length == address) {
      bytes += remove_gap(start);
      address = start;
    }
  }
  // One empty block stays, or a small tensor made again and again would cost an allocation each
  // time.
  const bool has_spare = !gaps_by_size_.empty() && gaps_by_size_.rbegin()->first == kBlockBytes;
  if (bytes == whole && (whole != kBlockBytes || has_spare)) {
    blocks_.erase(block);
  } else {
    add_gap(address, bytes);
  }
}

BufferOffset Heap::locate(Address address) const {
  const auto& [start, block] = *std::prev(blocks_.upper_bound(address));
  return {block->handle, address - start};
}

void Memory::drain() {
  queue_.wait(queue_.flush());
  reclaim();
}

Memory::Ranges::iterator Memory::allocate(VkDeviceSize bytes) {
  // A host that runs ahead would otherwise fill the device with results that nobody holds.
  constexpr VkDeviceSize kMostRetired = 8 * kBlockBytes;
  reclaim();
  if (retired_bytes_ > kMostRetired) drain();
  Address address = 0;
  try {
    address = heap_.take(padded(bytes));
  } catch (const OutOfMemory&) {
    if (retired_bytes_ == 0) throw;
    drain();
    address = heap_.take(padded(bytes));
  }
  return allocated_.emplace(address, Range{address, padded(bytes)});
}

Memory::Ranges::iterator Memory::borrow(Range range) {
  longest_borrowed_ = std::max(longest_borrowed_, range.bytes);
  const Address address = range.address;
  return borrowed_.emplace(address, std::move(range));
}

void Memory::retire(Ranges::iterator range) noexcept {
  const bool is_ours = range->second.borrowed == VK_NULL_HANDLE;
  retired_bytes_ += is_ours ? range->second.bytes : 0;
  retired_.emplace_back(queue_.last(), std::move(range->second));
  (is_ours ? allocated_ : borrowed_).erase(range);
  reclaim();
}

void Memory::reclaim() noexcept {
  while (!retired_.empty() && retired_.front().first <= queue_.ended()) {
    // Its owner is let go last, since that may retire other ranges.
    const Range range = std::move(retired_.front().second);
    retired_.pop_front();
    if (range.borrowed != VK_NULL_HANDLE) continue;
    retired_bytes_ -= range.bytes;
    heap_.give_back(range.address, range.bytes);
  }
}

const Memory::Range* Memory::find(Address address, VkDeviceSize bytes) const {
  const auto holds = [&](const Range& range) {
    return bytes <= range.bytes && address - range.address <= range.bytes - bytes;
  };
  if (const auto after = allocated_.upper_bound(address);
      after != allocated_.begin() && holds(std::prev(after)->second)) {
    return &std::prev(after)->second;
  }
  // The caller's views may overlap.
  for (auto at = std::reverse_iterator(borrowed_.upper_bound(address));
       at != borrowed_.rend() && address - at->first <= longest_borrowed_; ++at) {
    if (holds(at->second)) return &at->second;
  }
  return nullptr;
}

BufferOffset Memory::locate(Address address, VkDeviceSize bytes) const {
  const Range* const range = find(address, bytes);
  if (range == nullptr) {
    throw ValueError("vulkan: a tensor lies in no known buffer; make it with vulkan::tensor");
  }
  if (range->borrowed == VK_NULL_HANDLE) return heap_.locate(address);
  return {range->borrowed, range->offset + address - range->address};
}

void Memory::find_users(std::span<const uint64_t> words,
                        std::set<std::shared_ptr<const void>>& users) const {
  // A number that only looks like an address keeps some memory a little longer.
  for (const uint64_t word : words) {
    if (const Range* const range = find(word, 1)) users.insert(range->users.lock());
  }
}

}  // namespace lanewise::vulkan
