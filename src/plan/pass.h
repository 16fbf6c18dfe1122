// One launch of a plan: a stage over some rows, and its table.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/backend.h"
#include "plan/batch.h"

namespace lanewise {

/// Where a call keeps what one launch leaves for the next, as offsets into its scratch memory.
struct ScratchMap {
  /// For each row, the number of its first chunk among all rows' chunks; then their count.
  std::vector<uint64_t> first_chunks;
  /// For each reduction: where its partial results start, and the size of one.
  std::vector<std::pair<uint64_t, int>> partials;
  uint64_t carried = 0;
  uint64_t carried_bytes = 0;
  uint64_t bytes = 0;
};

class Pass {
 public:
  /// `layouts` has one for each row, or none if all are dense.
  Pass(const Stage& stage, const Batch& batch, std::vector<Batch::Row> rows,
       std::span<Layout> layouts);

  Program program() const;

  /// Compiles the program, and writes the parts of the table that last.
  Launch prepare(const Arguments& arguments, Runtime& runtime);

  /// Writes this call's addresses and numbers into the table.
  void fill(const Arguments& arguments, const ScratchMap& map, uint64_t scratch);

 private:
  uint64_t* item_words(size_t row) { return table_.data() + rows_.size() + row * row_size_; }
  uint64_t count_chunks(size_t row) const;
  void write_layout(const Program& format, size_t row);
  void fill_addresses(const Arguments& arguments, int column);

  const Stage* stage_;
  const Batch* batch_;
  std::vector<Batch::Row> rows_;
  std::span<Layout> layouts_;
  Walk walk_;
  std::shared_ptr<const Executable> executable_;
  std::vector<uint64_t> table_;
  size_t row_size_ = 0;
  // For each column, the slot's version or the scratch address that it was written for.
  std::vector<uint64_t> filled_for_;
};

}  // namespace lanewise
