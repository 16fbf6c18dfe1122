// Builds one stage's graph from parts of a trace.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "ir/convert.h"
#include "ir/lower.h"
#include "ir/machine_type.h"
#include "schedule/stages.h"

namespace lanewise {

inline constexpr uint8_t kOnPlace = kOnElement | kOnChunk;
inline constexpr int kCarriedSize = 8;

template <class T>
int find_or_add(std::vector<T>& list, const T& item) {
  const auto at = std::find(list.begin(), list.end(), item) - list.begin();
  if (static_cast<size_t>(at) == list.size()) list.push_back(item);
  return static_cast<int>(at);
}

/// What the stages of one trace hand to each other, as nodes of the trace.
struct Handover {
  Trace& trace;
  std::vector<Result> results;
  bool has_prologue = false;
  std::vector<Id> words{};
  std::vector<Id> carried{};
  std::vector<Id> reductions{};
};

/// Copies parts of a trace into one stage, and fetches what belongs to an earlier one.
class StageBuilder {
 public:
  enum class Role : uint8_t { Prologue, Elements, Fold };

  StageBuilder(Handover& handover, Role role, int first_result)
      : handover_(handover),
        traced_(handover.trace.graph),
        role_(role),
        first_result_(first_result) {}

  void write(const Effect& effect, Op op = Op::Write) {
    const Id value = copy(effect.value);
    const Id condition = copy(effect.condition);
    graph_.add(op, graph_[value].type, address(effect.slot), value, condition);
  }

  void store(const Effect& effect) {
    const Id value = copy(effect.value);
    const DType type = graph_[value].type;
    graph_.add(
        {Op::Store, type, {value, kNone, kNone}, operand({Source::Slot, effect.slot}, type)});
  }

  void skip(Id condition) { graph_.add(Op::Skip, DType::Bool, copy(condition)); }

  void write_carried() {
    for (size_t k = 0; k < handover_.carried.size(); ++k) {
      const Id word = to_word(graph_, copy(handover_.carried[k]));
      write_always(carried_address(static_cast<int>(k)), word);
    }
  }

  void write_partials() {
    for (size_t k = 0; k < handover_.reductions.size(); ++k) {
      const Node reduction = traced_[handover_.reductions[k]];
      const Id partial = graph_.add(reduction.op, reduction.type, copy(reduction.in[0]));
      const Id chunk =
          graph_.add(Op::Convert, DType::UInt64, graph_.leaf(Op::Chunk, DType::UInt32));
      const Id offset = graph_.add(Op::Mul, DType::UInt64, chunk, word(size_of(reduction.type)));
      const Id first = column({Source::Partials, static_cast<int>(k)});
      write_always(graph_.add(Op::Add, DType::UInt64, first, offset), partial);
    }
  }

  std::optional<Stage> finish() {
    if (graph_.effects().empty()) return {};
    // The operands' addresses go first.
    const uint64_t shift = operands_.size();
    Stage stage;
    rewrite(graph_, graph_.effects(), [&](Id, Node node) {
      node.imm += node.op == Op::RowWord ? shift : 0;
      return stage.program.graph.add(node);
    });
    stage.program.graph = tabulate(stage.program.graph);
    stage.columns = operands_;
    stage.columns.insert(stage.columns.end(), columns_.begin(), columns_.end());
    stage.program.operands = operand_sizes_;
    stage.program.columns = static_cast<int>(stage.columns.size());
    stage.program.has_elements = role_ != Role::Prologue;
    stage.program.whole_rows = role_ != Role::Elements;
    return stage;
  }

 private:
  using Source = Column::Source;

  Id word(uint64_t value) { return graph_.constant(DType::UInt64, value); }
  Id column(Column source) {
    return graph_.leaf(Op::RowWord, DType::UInt64, find_or_add(columns_, source));
  }
  uint64_t operand(Column source, DType type) {
    const int index = find_or_add(operands_, source);
    operand_sizes_.resize(operands_.size(), size_of(type));
    return index;
  }
  void write_always(Id address, Id value) {
    graph_.add(Op::Write, graph_[value].type, address, value, graph_.constant(DType::Bool, 1));
  }
  Id carried_address(int index) {
    return graph_.add(Op::Add, DType::UInt64, column({Source::Carried}),
                      word(static_cast<uint64_t>(index) * kCarriedSize));
  }
  Id from_host(Id id) {
    const Id bits = graph_.leaf(Op::GroupWord, DType::UInt64, find_or_add(handover_.words, id));
    return from_word(graph_, bits, traced_[id].type);
  }

  Id address(int slot) {
    const bool per_row = slot < first_result_
                             ? handover_.trace.types[slot].per_tensor
                             : handover_.results[slot - first_result_].kind != Result::Kind::Total;
    if (per_row) return column({Source::Slot, slot});
    // The host takes a tensor's address as it takes a number.
    constexpr uint64_t kAddressOf = uint64_t{1} << 32;
    return from_host(traced_.leaf(Op::Argument, DType::UInt64, kAddressOf | slot, kOnCall));
  }

  bool is_on_host(Id id) const { return (traced_[id].depends & (kOnCall | kOnDevice)) == kOnCall; }
  bool is_carried(Id id) const {
    return handover_.has_prologue && role_ != Role::Prologue &&
           (traced_[id].depends & (kOnDevice | kOnPlace | kOnReduction)) == kOnDevice;
  }

  Id emit(Id id, const Node& node) {
    if (is_on_host(id)) return from_host(id);
    if (is_carried(id)) {
      const Id place = carried_address(find_or_add(handover_.carried, id));
      return from_word(graph_, graph_.add(Op::Read, word_type(node.type), place), node.type);
    }
    if (is_reduction(node.op)) {
      const Column partials{Source::Partials, find_or_add(handover_.reductions, id)};
      const Id partial = graph_.leaf(Op::Load, node.type, operand(partials, node.type));
      return graph_.add(node.op, node.type, partial);
    }
    if (node.op == Op::Position) return from_word(graph_, column({Source::Position}), node.type);
    if (node.op != Op::Argument) return graph_.add(node);
    const int slot = static_cast<int>(node.imm);
    if ((node.depends & kOnElement) == 0) return graph_.add(Op::Read, node.type, address(slot));
    return graph_.leaf(Op::Load, node.type, operand({Source::Slot, slot}, node.type));
  }

  Id copy(Id root) {
    return rewrite(
        traced_, std::array{root}, [&](Id id, const Node& node) { return emit(id, node); },
        [&](Id id) { return is_on_host(id) || is_carried(id) || is_reduction(traced_[id].op); })[0];
  }

  Handover& handover_;
  Graph& traced_;
  Role role_;
  int first_result_;
  Graph graph_;
  std::vector<Column> operands_;
  std::vector<int> operand_sizes_;
  std::vector<Column> columns_;
};

}  // namespace lanewise
