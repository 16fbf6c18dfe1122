#include "backends/cuda_hip/memory.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "backends/compiled.h"

namespace lanewise::cuda_hip {
namespace {

bool equal_tables(std::span<const Launch> launches, const uint64_t* words) {
  return std::ranges::all_of(launches, [&](const Launch& launch) {
    return uploaded_bytes(launch) == 0 ||
           std::equal(launch.table.begin(), launch.table.end(),
                      std::exchange(words, words + launch.table.size()));
  });
}

}  // namespace

CallMemory::OfStream& CallMemory::memory_of(Handle stream) {
  constexpr size_t kMaxStreams = 256;
  const uint64_t id = driver_.identify(stream);
  // Nothing tells us that a stream has been destroyed, so now and then all start afresh.
  if (by_stream_.size() >= kMaxStreams && !by_stream_.contains(id)) {
    driver_.check(driver_.synchronize_device(), "waiting for the device");
    for (const auto& [other, own] : std::exchange(by_stream_, {})) {
      driver_.free(own.scratch.address);
      for (const Kept& kept : own.tables) driver_.free(kept.block.address);
    }
  }
  return by_stream_[id];
}

Address CallMemory::grow(Block& block, size_t bytes, Handle stream) {
  if (block.bytes >= bytes) return block.address;
  Block larger{0, bytes};
  driver_.check(has_memory_pools_ ? driver_.allocate_async(&larger.address, bytes, stream)
                                  : driver_.allocate(&larger.address, bytes),
                "allocating scratch memory");
  const Address old = std::exchange(block, larger).address;
  if (old != 0)
    driver_.check(has_memory_pools_ ? driver_.free_async(old, stream) : driver_.free(old),
                  "freeing scratch memory");
  return larger.address;
}

Address CallMemory::for_stream(Handle stream, size_t bytes) {
  return grow(memory_of(stream).scratch, bytes, stream);
}

// Tables take the place of those of their own size, which are mostly the same call's.
Address CallMemory::keep(std::span<const Launch> launches, size_t bytes, Handle stream) {
  constexpr size_t kMostTables = 4;
  const size_t words = bytes / sizeof(uint64_t);
  std::vector<Kept>& tables = memory_of(stream).tables;
  auto found = std::ranges::find(tables, words, [](const Kept& each) { return each.words.size(); });
  if (found == tables.end()) {
    if (tables.size() < kMostTables) tables.emplace_back();
    found = tables.end() - 1;
  }
  std::rotate(tables.begin(), found, found + 1);
  Kept& kept = tables.front();
  if (kept.words.size() != words || !equal_tables(launches, kept.words.data())) {
    kept.words.clear();  // in case the driver fails
    upload(grow(kept.block, bytes, stream), launches, bytes, stream, false);
    kept.words.resize(words);
    gather_tables(launches, kept.words.data());
  }
  return kept.block.address;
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

const CallMemory::Staging& CallMemory::stage(size_t words) {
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
  return staging_.emplace_back(next);
}

void CallMemory::upload(Address to, std::span<const Launch> launches, size_t bytes, Handle stream,
                        bool for_graph) {
  constexpr unsigned kNonBlocking = 1;
  if (for_graph && side_stream_ == nullptr)
    driver_.check(driver_.create_stream(&side_stream_, kNonBlocking), "creating a stream");
  const Staging& staged = stage(bytes / sizeof(uint64_t));
  gather_tables(launches, staged.words);
  driver_.check(driver_.upload(to, staged.words, bytes, for_graph ? side_stream_ : stream),
                "uploading a table");
  driver_.check(
      for_graph ? driver_.synchronize(side_stream_) : driver_.record_event(staged.uploaded, stream),
      "uploading a table");
}

size_t CallMemory::device_bytes() const {
  size_t bytes = graph_bytes_;
  for (const auto& [id, own] : by_stream_) {
    bytes += own.scratch.bytes;
    for (const Kept& kept : own.tables) bytes += kept.block.bytes;
  }
  return bytes;
}

}  // namespace lanewise::cuda_hip
