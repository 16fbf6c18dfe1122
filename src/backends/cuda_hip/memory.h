// Device memory for a call's tables and scratch, and the way in which the tables get there.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "backends/cuda_hip/api.h"
#include "core/backend.h"

namespace lanewise::cuda_hip {

/// Lets this thread allocate and load code while a graph is being captured.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) {
    driver_.exchange_capture_mode(&mode_);
  }
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_;
  int mode_ = 2;
};

/// Every function needs the device to be current, and one caller at a time.
class CallMemory {
 public:
  explicit CallMemory(const Driver& driver) : driver_(driver) {}

  /// Lets scratch grow without waiting for the device.
  void use_pools() { has_memory_pools_ = true; }

  /// A stream's own memory. The stream's order keeps one call from overwriting an earlier one's.
  Address for_stream(Handle stream, size_t bytes);

  /// Memory that stays a captured graph's for as long as the graph lives.
  Address for_graph(Handle graph, size_t bytes);

  /// Copies the tables that are not inline, `bytes` in all, in the order of `stream`; or at once,
  /// for a graph.
  void upload(Address to, std::span<const Launch> launches, size_t bytes, Handle stream,
              bool for_graph);

  /// Up to this size an upload is a good part of a call's time, and tables are worth keeping.
  static constexpr size_t kMostKeptBytes = size_t{64} << 10;
  /// Where those tables lie for the next launches on `stream`. The last of each of a few sizes
  /// stay on the device, and are not uploaded again.
  Address keep(std::span<const Launch> launches, size_t bytes, Handle stream);

  size_t device_bytes() const;

 private:
  struct Block {
    Address address = 0;
    size_t bytes = 0;
  };

  /// A call's tables on the device, and the host's copy of them.
  struct Kept {
    Block block;
    std::vector<uint64_t> words;
  };

  struct OfStream {
    Block scratch;
    /// The latest comes first.
    std::vector<Kept> tables;
  };

  struct Staging {
    uint64_t* words;
    size_t capacity;
    Handle uploaded;
  };

  OfStream& memory_of(Handle stream);
  /// Gives a stream's block room for `bytes`. It may lose what it held.
  Address grow(Block& block, size_t bytes, Handle stream);
  /// Pinned memory that no earlier upload still reads.
  const Staging& stage(size_t words);

  const Driver& driver_;
  bool has_memory_pools_ = false;
  std::map<uint64_t, OfStream> by_stream_;
  /// The longest unused comes first.
  std::deque<Staging> staging_;
  Handle side_stream_ = nullptr;
  size_t graph_bytes_ = 0;
  // A graph's destructor may not call the driver, so its blocks wait here for the next graph.
  std::mutex returned_mutex_;
  std::multimap<size_t, Address> returned_;
};

}  // namespace lanewise::cuda_hip
