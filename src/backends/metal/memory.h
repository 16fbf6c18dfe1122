// A tensor's address is a GPU address. Metal must be told which buffers such addresses lead to.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backends/metal/api.h"
#include "core/backend.h"

namespace lanewise::metal {

using Buffer = Owned<MTL::Buffer>;

/// A buffer that the host can read and write too. Throws OutOfMemory.
Buffer new_buffer(MTL::Device* device, size_t bytes);

/// The buffers of a device's tensors, by address. Any thread may use it.
class Buffers {
 public:
  /// The buffer's address. It can be found until the last copy of the result is gone.
  std::shared_ptr<void> hold(const Buffer& buffer);

  struct Place {
    Buffer buffer;
    size_t offset;
  };

  /// Throws a ValueError unless the bytes lie in one buffer.
  Place find(const void* address, size_t bytes) const;

  /// Each buffer into which a word of a table points. A number that only looks like an address
  /// costs nothing but that buffer's residency.
  std::vector<Buffer> named_by(std::span<const Launch> launches) const;

 private:
  struct Entry {
    Buffer buffer;
    uint64_t first;
    size_t holders;
  };

  const Entry* containing(uint64_t address) const;

  mutable std::mutex mutex_;
  /// By the address past the end.
  std::map<uint64_t, Entry> entries_;
};

}  // namespace lanewise::metal
