#pragma once

#include <cstdint>

#include "backends/cpu/machine.h"

namespace lanewise::cpu {

/// One thread's run through some chunks of a launch that is not grouped.
class FlatInterpreter {
 public:
  /// `streams` says that the tensors are too large for the caches, and worth prefetching.
  FlatInterpreter(const Routine& routine, const Launch& launch, bool streams);

  void run(uint32_t first_chunk, uint32_t end_chunk);

 private:
  /// What a step prefetches, in bytes from the start of an operand's present tile.
  struct Share {
    int operand = 0;
    size_t bytes = 0;
    size_t offset = 0;
    size_t advance = 0;
  };

  uint64_t address(int operand) const { return item_[Program::field_word(operand)]; }
  int64_t size(int dimension) const {
    return static_cast<int64_t>(item_[program_.size_word(dimension)]);
  }
  void share_prefetches(bool streams);
  std::byte* lanes(size_t reduction) const;
  void run_patch();
  void run_elements(int64_t begin, int64_t end);
  bool goes_by_rows() const;
  void run_rows(int64_t begin, int64_t end);
  /// `find` gives an operand's place in its tensor, with no data if it must be copied.
  template <class Find>
  void run_tile(int64_t begin, size_t count, Packs packs, Find find);
  template <bool kBack>
  void set_lanes_aside(size_t count) const;
  void run_body(int64_t begin, Packs packs);
  /// Where a tile lies in a tensor, or null if it is not contiguous.
  std::byte* contiguous(int operand, int64_t begin, size_t count) const;
  template <bool kToTensor>
  void transfer(int operand, int64_t begin, size_t count, std::byte* tile) const;

  const Routine& routine_;
  const Program& program_;
  const Launch& launch_;
  size_t item_size_;
  Arena arena_;
  Machine machine_;
  std::byte* lanes_;
  Share* shares_;
  Recycled<uint64_t> patch_;

  const uint64_t* item_ = nullptr;
  uint64_t chunk_ = 0;
  bool skipped_ = false;
  /// How many lanes of each seldom sum are known to be zero.
  size_t clean_lanes_ = 0;
};

}  // namespace lanewise::cpu
