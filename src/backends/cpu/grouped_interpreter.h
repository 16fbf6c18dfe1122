#pragma once

#include <vector>

#include "backends/cpu/grouped_compiler.h"
#include "backends/cpu/tile.h"

namespace lanewise::cpu {

/// One thread's run through some chunks of a grouped launch.
///
/// It joins neighbouring tasks into rectangles, and cuts those into patches: as many units as fit a
/// few tiles, or one longer unit. Each pass then goes over the tiles of a patch. A strip is the
/// rows of a patch whose own values are computed together: all of them, unless it is a tall square.
class GroupedInterpreter {
 public:
  /// `streams` says that the tensors are too large for the caches, and worth prefetching.
  GroupedInterpreter(const GroupedRoutine& routine, const Launch& launch, bool streams);

  void run(uint32_t first_chunk, uint32_t end_chunk);

 private:
  int64_t cut(Program::Cut which) const {
    return static_cast<int64_t>(item_[program_.cut_word(which)]);
  }
  int64_t size(int dimension) const {
    return static_cast<int64_t>(item_[program_.size_word(dimension)]);
  }
  TileOperand operand(Id node) const { return operands_[graph_[node].imm].part(patch_, tile_); }

  bool begin_item(size_t item);
  void run_tasks(int64_t first, int64_t end);
  void run_rectangle(const Tile& rectangle);
  void run_patch();
  void run_strip(const GroupedRoutine::Pass& pass, Machine*& machines, bool prefetches);
  void end_phases(const GroupedRoutine::Phases& phases, const Machine* machines);
  std::byte* held(Id node) const;
  void run_phase(const Phase& phase, Machine& machine, std::byte*& next_output, bool prefetches);
  Register fetch(Id node, int width, std::byte* buffer, std::byte* pack);
  bool is_element_store(Id end) const;
  void end_sweep(Id end, std::byte* values);
  void reduce(Id reduction, const std::byte* terms);
  void add_to_columns(Id store, const std::byte* terms) const;
  void finish_unit(Id reduction);

  const GroupedRoutine& routine_;
  const Program& program_;
  const Graph& graph_;
  const Launch& launch_;
  bool streams_;

  Arena arena_;
  /// One for each phase, in order.
  std::vector<Machine>& machines_;
  /// The item's scalars, by node.
  uint64_t* scalars_;
  /// Where a reduction, or what a phase has left for another, has its values. By node.
  std::byte** held_;
  /// Buffers for a sweep's stores, a pack for each load, and room to work in.
  std::byte* outputs_;
  std::byte* packs_;
  std::byte* work_;
  /// Over the patch.
  TileOperand* operands_;
  /// For each reduction over a unit, by node: a value for each piece of each row of the patch.
  std::vector<std::vector<uint64_t>>& pieces_;

  const uint64_t* item_ = nullptr;
  Tile patch_{};
  Tile strip_{};
  Tile tile_{};
};

}  // namespace lanewise::cpu
