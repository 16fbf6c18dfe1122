#include "backends/metal/memory.h"

#include <algorithm>

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::metal {

Buffer new_buffer(MTL::Device* device, size_t bytes) {
  if (bytes > device->maxBufferLength()) {
    throw OutOfMemory(text("metal: a buffer of ", bytes, " bytes is past the device's limit of ",
                           device->maxBufferLength()));
  }
  Buffer buffer = NS::TransferPtr(device->newBuffer(bytes, MTL::ResourceStorageModeShared));
  if (!buffer) throw OutOfMemory(text("metal: allocating ", bytes, " bytes failed"));
  return buffer;
}

std::shared_ptr<void> Buffers::hold(const Buffer& buffer) {
  const uint64_t first = buffer->gpuAddress();
  const uint64_t end = first + buffer->length();
  if (first == 0) throw DeviceError("metal: this GPU gives its buffers no addresses");
  {
    const std::scoped_lock lock(mutex_);
    const auto next = entries_.upper_bound(first);
    if (next != entries_.end() && next->second.first < end &&
        next->second.buffer.get() != buffer.get()) {
      throw ValueError("metal: buffer shares a heap's memory with another tensor's buffer");
    }
    ++entries_.try_emplace(end, Entry{buffer, first, 0}).first->second.holders;
  }
  return {reinterpret_cast<void*>(first), [this, end](void* /*address*/) {
            const Pool pool;
            const std::scoped_lock lock(mutex_);
            if (--entries_.at(end).holders == 0) entries_.erase(end);
          }};
}

const Buffers::Entry* Buffers::containing(uint64_t address) const {
  const auto next = entries_.upper_bound(address);
  return next != entries_.end() && next->second.first <= address ? &next->second : nullptr;
}

Buffers::Place Buffers::find(const void* address, size_t bytes) const {
  const auto first = reinterpret_cast<uintptr_t>(address);
  const std::scoped_lock lock(mutex_);
  const Entry* const entry = containing(first);
  if (entry == nullptr || (bytes > 0 && containing(first + bytes - 1) != entry)) {
    throw ValueError("metal: a tensor is in no known buffer; make it with metal::tensor");
  }
  return {entry->buffer, first - entry->first};
}

std::vector<Buffer> Buffers::named_by(std::span<const Launch> launches) const {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty()) return {};
  const uint64_t lowest = entries_.begin()->second.first;
  std::vector<const Entry*> named;
  for (const Launch& launch : launches) {
    for (const uint64_t word : launch.table) {
      if (const Entry* entry = word < lowest ? nullptr : containing(word)) named.push_back(entry);
    }
  }
  std::sort(named.begin(), named.end());
  named.erase(std::unique(named.begin(), named.end()), named.end());
  std::vector<Buffer> buffers;
  buffers.reserve(named.size());
  for (const Entry* entry : named) buffers.push_back(entry->buffer);
  return buffers;
}

}  // namespace lanewise::metal
