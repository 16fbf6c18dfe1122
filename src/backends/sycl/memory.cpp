#include "backends/sycl/memory.h"

#include <algorithm>

namespace lanewise::sycl {
namespace {

bool is_idle(const Pool::Block& block) { return !block.last_use || block.last_use->has_come(); }

}  // namespace

Pool::Block& Pool::lend(size_t bytes, size_t queue) {
  // The host may run this many calls ahead of the device before it waits.
  constexpr size_t kMaxBlocks = 64;
  if (blocks_.size() >= kMaxBlocks && !is_idle(blocks_.front())) blocks_.front().last_use->wait();
  const auto found = std::ranges::find_if(blocks_, [&](const Block& block) {
    const bool follows = place_ == Place::Device && block.queue == queue;
    return block.bytes >= bytes && (follows || is_idle(block));
  });
  if (found != blocks_.end()) {
    blocks_.splice(blocks_.end(), blocks_, found);
    return blocks_.back();
  }
  trim();
  const auto free = [&driver = driver_](std::byte* memory) { driver.free(memory); };
  return blocks_.emplace_back(
      Block{{static_cast<std::byte*>(driver_.allocate(bytes, place_)), free}, bytes});
}

std::byte* Pool::give(size_t bytes) {
  void* const memory = driver_.allocate(bytes, place_);
  given_bytes_ += bytes;
  return static_cast<std::byte*>(memory);
}

void Pool::trim() { blocks_.remove_if(is_idle); }

size_t Pool::bytes() const {
  size_t total = given_bytes_;
  for (const Block& block : blocks_) total += block.bytes;
  return total;
}

}  // namespace lanewise::sycl
