#include "backends/cuda_hip/memory.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

namespace lanewise::cuda_hip {

Address CallMemory::for_stream(Handle stream, size_t bytes) {
  constexpr size_t kMaxStreams = 256;
  const uint64_t id = driver_.identify(stream);
  if (const auto known = by_stream_.find(id);
      known != by_stream_.end() && known->second.bytes >= bytes) {
    return known->second.address;
  }
  // Nothing tells us that a stream has been destroyed, so now and then all start afresh.
  if (by_stream_.size() >= kMaxStreams) {
    driver_.check(driver_.synchronize_device(), "waiting for the device");
    for (const auto& [other, block] : std::exchange(by_stream_, {})) driver_.free(block.address);
  }
  Block larger{0, bytes};
  driver_.check(has_memory_pools_ ? driver_.allocate_async(&larger.address, bytes, stream)
                                  : driver_.allocate(&larger.address, bytes),
                "allocating scratch memory");
  const Address old = std::exchange(by_stream_[id], larger).address;
  if (old != 0)
    driver_.check(has_memory_pools_ ? driver_.free_async(old, stream) : driver_.free(old),
                  "freeing scratch memory");
  return larger.address;
}

Address CallMemory::for_graph(Handle graph, size_t bytes) {
  struct Loan {
    CallMemory* lender;
    Block block;
  };
  auto loan = std::make_unique<Loan>(Loan{this, {0, bytes}});
  {
    const std::scoped_lock lock(returned_mutex_);
    if (const auto spare = returned_.lower_bound(bytes); spare != returned_.end()) {
      loan->block = {spare->second, spare->first};
      returned_.erase(spare);
    }
  }
  if (loan->block.address == 0) {
    driver_.check(driver_.allocate(&loan->block.address, bytes), "allocating a graph's table");
    graph_bytes_ += bytes;
  }
  const auto give_back = [](void* pointer) {
    const std::unique_ptr<Loan> ended(static_cast<Loan*>(pointer));
    const std::scoped_lock lock(ended->lender->returned_mutex_);
    ended->lender->returned_.emplace(ended->block.bytes, ended->block.address);
  };
  const Address address = loan->block.address;
  driver_.after_graph(graph, loan.release(), give_back);
  return address;
}

std::span<uint64_t> CallMemory::stage(size_t words) {
  // The host may run this many uploads ahead of the device before it waits.
  constexpr size_t kMaxAhead = 64;
  constexpr size_t kLeastWords = 512;
  constexpr unsigned kNoTiming = 2;
  const size_t capacity = std::bit_ceil(std::max(words, kLeastWords));
  const auto oldest = std::ranges::find(staging_, capacity, &Staging::capacity);
  Staging next{nullptr, capacity, nullptr};
  if (oldest != staging_.end() && driver_.has_happened(oldest->uploaded)) {
    next = *oldest;
  } else if (std::cmp_greater_equal(std::ranges::count(staging_, capacity, &Staging::capacity),
                                    kMaxAhead)) {
    driver_.check(driver_.wait_for_event(oldest->uploaded), "waiting for an earlier call");
    next = *oldest;
  }
  if (next.words != nullptr) {
    staging_.erase(oldest);
  } else {
    driver_.check(driver_.allocate_pinned(reinterpret_cast<void**>(&next.words),
                                          capacity * sizeof(uint64_t), 0),
                  "allocating pinned memory");
    driver_.check(driver_.create_event(&next.uploaded, kNoTiming), "creating an event");
  }
  staging_.push_back(next);
  return {next.words, words};
}

void CallMemory::upload(Address to, size_t words, Handle stream, bool for_graph) {
  constexpr unsigned kNonBlocking = 1;
  if (for_graph && side_stream_ == nullptr)
    driver_.check(driver_.create_stream(&side_stream_, kNonBlocking), "creating a stream");
  const Staging& staged = staging_.back();
  driver_.check(
      driver_.upload(to, staged.words, words * sizeof(uint64_t), for_graph ? side_stream_ : stream),
      "uploading a table");
  driver_.check(
      for_graph ? driver_.synchronize(side_stream_) : driver_.record_event(staged.uploaded, stream),
      "uploading a table");
}

size_t CallMemory::device_bytes() const {
  size_t bytes = graph_bytes_;
  for (const auto& [id, block] : by_stream_) bytes += block.bytes;
  return bytes;
}

}  // namespace lanewise::cuda_hip
