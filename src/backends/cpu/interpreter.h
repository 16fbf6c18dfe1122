#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/compiler.h"
#include "core/backend.h"

namespace lanewise::cpu {

/// One thread's run through some chunks of a launch.
class Interpreter {
 public:
  /// `streams` says that the tensors are too large for the caches, and worth prefetching.
  Interpreter(const Routine& routine, const Launch& launch, int64_t chunk_size, bool streams);

  void run(uint32_t first_chunk, uint32_t end_chunk);

 private:
  /// What a step prefetches, in bytes from the start of an operand's present tile.
  struct Share {
    int operand = 0;
    size_t bytes = 0;
    size_t offset = 0;
    size_t advance = 0;
  };

  uint64_t address(int operand) const { return row_[Program::column_word(operand)]; }
  void share_prefetches(bool streams);
  std::byte* buffer(int index) const;
  std::byte* lanes(size_t reduction) const;
  void evaluate_all(const std::vector<Id>& nodes);
  void run_head();
  void run_square();
  void run_elements(int64_t begin, int64_t end);
  void run_tile(int64_t begin, size_t count);
  template <bool kBack>
  void set_lanes_aside(size_t count) const;
  void run_body(int64_t begin, size_t packs);
  /// Where a tile lies in a tensor, or null if it is not contiguous.
  std::byte* contiguous(int operand, int64_t begin, size_t count) const;
  template <bool kToTensor>
  void transfer(int operand, int64_t begin, size_t count, std::byte* tile) const;

  const Routine& routine_;
  const Program& program_;
  const Launch& launch_;
  int64_t chunk_size_;
  size_t row_size_;
  size_t buffer_bytes_;
  std::byte* arena_;
  Share* shares_;
  Register* registers_;
  uint64_t* values_;
  std::vector<uint64_t> square_;

  const uint64_t* row_ = nullptr;
  uint64_t chunk_ = 0;
  bool skipped_ = false;
};

}  // namespace lanewise::cpu
