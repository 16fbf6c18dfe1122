#include "backends/metal/calls.h"

#include <utility>

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::metal {

Buffer Calls::take_block(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto fitting = spare_.lower_bound(bytes);
  if (fitting != spare_.end()) return spare_.extract(fitting).mapped();
  // The new one replaces a smaller one, so there are never more blocks than calls in flight.
  if (!spare_.empty()) spare_.erase(spare_.begin());
  return new_buffer(device_, bytes);
}

Call Calls::begin(MTL::CommandQueue* queue, size_t block_bytes) {
  if (queue->device() != device_) throw ValueError("metal: stream is a queue of another device");
  Call call;
  call.commands = NS::RetainPtr(queue->commandBuffer());
  if (!call.commands) throw DeviceError("metal: the queue gave no command buffer");
  collect();
  if (block_bytes > 0) call.block = take_block(block_bytes);
  return call;
}

void Calls::commit(Call call) {
  call.commands->commit();
  const std::scoped_lock lock(mutex_);
  running_.push_back(std::move(call));
}

void Calls::wait(MTL::CommandQueue* queue) {
  commit(begin(queue));
  std::vector<Owned<MTL::CommandBuffer>> awaited;
  {
    const std::scoped_lock lock(mutex_);
    for (const Call& call : running_) {
      if (call.commands->commandQueue() == queue) awaited.push_back(call.commands);
    }
  }
  for (const auto& commands : awaited) commands->waitUntilCompleted();
  collect();
}

void Calls::collect() {
  std::string failure;
  const std::scoped_lock lock(mutex_);
  running_.remove_if([&](const Call& call) {
    const MTL::CommandBufferStatus status = call.commands->status();
    if (status < MTL::CommandBufferStatusCompleted) return false;
    if (status == MTL::CommandBufferStatusError) failure = describe(call.commands->error());
    if (call.block) spare_.emplace(call.block->length(), call.block);
    return true;
  });
  if (!failure.empty()) throw DeviceError(text("metal: an earlier call failed: ", failure));
}

size_t Calls::block_bytes() {
  const std::scoped_lock lock(mutex_);
  size_t bytes = 0;
  for (const Call& call : running_) bytes += call.block ? call.block->length() : 0;
  for (const auto& [size, block] : spare_) bytes += size;
  return bytes;
}

void Calls::drop_spare_blocks() {
  const std::scoped_lock lock(mutex_);
  spare_.clear();
}

}  // namespace lanewise::metal
