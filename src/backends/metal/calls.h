// The calls that a device has yet to finish, and the memory that they hold.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "backends/metal/memory.h"

namespace lanewise::metal {

struct Call {
  Owned<MTL::CommandBuffer> commands;
  /// What it reaches by address, which a command buffer does not promise to retain.
  std::vector<Buffer> used;
  /// Its scratch and its large tables, if it has any.
  Buffer block;
};

/// Any thread may use it. A call that failed on the GPU is reported once, as a DeviceError from
/// whichever function next notices it.
class Calls {
 public:
  explicit Calls(MTL::Device* device) : device_(device) {}

  /// A call with an empty command buffer, and a block that no other call uses.
  Call begin(MTL::CommandQueue* queue, size_t block_bytes = 0);
  void commit(Call call);
  /// Waits for all that has been committed to a queue, the caller's own work too.
  void wait(MTL::CommandQueue* queue);
  /// Lets go of what the finished calls hold.
  void collect();

  size_t block_bytes();
  void drop_spare_blocks();

 private:
  Buffer take_block(size_t bytes);

  MTL::Device* device_;
  std::mutex mutex_;
  std::list<Call> running_;
  std::multimap<size_t, Buffer> spare_;
};

}  // namespace lanewise::metal
