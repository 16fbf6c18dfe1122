// Builds one stage's program from parts of a trace.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "schedule/schedule.h"
#include "trace/trace.h"

namespace lanewise {

template <class T>
int find_or_add(std::vector<T>& list, const T& item) {
  const auto at = std::find(list.begin(), list.end(), item) - list.begin();
  if (static_cast<size_t>(at) == list.size()) list.push_back(item);
  return static_cast<int>(at);
}

/// Something that a stage must write.
struct Sink {
  enum class Kind : uint8_t {
    Value,    // an effect: a parameter's new value, or a result
    Flag,     // an effect that raises a flag
    Terms,    // the terms of a reduction, for a later stage to fold
    Reduced,  // a reduction's value, for a later stage that cannot compute it
  };

  Kind kind;
  /// The effect's value, or the reduction.
  Id node;
  /// What one thing is written for.
  Scope domain;
  int round = 0;
  /// Of an effect.
  int slot = -1;
  Id condition = kNone;
  /// The part of the slot that it writes. Its count is the width of the stage that can take it.
  Window window{};

  bool is_effect() const { return kind <= Kind::Flag; }
  bool operator==(const Sink&) const = default;
};

/// What the stages of one trace hand to each other. They are built from the last to the first, and
/// each notes here what it needs from those before it.
class Handover {
 public:
  Handover(Trace& trace, Variant variant, bool has_prologue);

  /// How many reductions over the whole list must have ended before a node is known.
  int round_of(Id node) const { return rounds_[node]; }
  /// The round in which a reduction's terms are made.
  int round_of_terms(Id reduction) const;
  /// Where its terms would lie.
  Buffer terms_of(Id reduction) const;

  /// The buffer that a Terms or a Reduced sink writes to.
  int buffer_for(Sink::Kind kind, Id reduction);
  /// The same, and an earlier stage is asked to fill it.
  int request(Sink::Kind kind, Id reduction);
  int carried_buffer();

  Trace& trace;
  const Variant variant;
  /// If so, all arithmetic on the device's scalars is done there, and carried to the other stages.
  const bool has_prologue;

  /// The sinks that no stage has taken yet.
  std::vector<Sink> pending;
  /// The nodes that the host computes, and those that the prologue does.
  std::vector<Id> words;
  std::vector<Id> carried;
  std::vector<Buffer> buffers;

 private:
  std::vector<int> rounds_;
  /// For each buffer, its reduction and what it holds of it.
  std::vector<std::pair<Id, Sink::Kind>> owners_;
};

/// Copies what its sinks need into one program, and fetches what belongs to an earlier stage.
class StageBuilder {
 public:
  /// `stage` has its kind, its round and its unit. A fold names one reduction whose terms it takes.
  StageBuilder(Handover& handover, Stage stage, Id folded = kNone);

  /// Whether this stage finishes a reduction itself.
  bool computes(Id reduction) const;

  void add(const Sink& sink);
  /// For the prologue, after every other stage has been built.
  void write_carried();

  /// Nothing if there was nothing to write.
  std::optional<Stage> finish();

  /// The slots that it reads.
  std::vector<Field> reads;

 private:
  using Source = Field::Source;

  Program::Kind kind() const { return stage_.program.kind; }
  Id word(uint64_t value) { return graph_.constant(DType::UInt64, value); }
  Id field(Field source);
  uint64_t operand(Field source, int bits, Scope scope);
  /// What a scope of the trace is in this program.
  Scope local(Scope scope) const;

  Id load(Field source, DType type, Scope scope);
  void store(Field target, Id value, Scope domain);
  Id address_of(int slot, bool per_item);
  Id read(Id address, DType type);
  void write(Id address, Id value);
  void add_terms(Id reduction);

  Id from_host(Id id);
  Id carried_address(int index);
  Id index_from(Field source);
  Id reduction(Id id, const Node& node);
  Id leaf(const Node& node);
  bool is_on_host(Id id) const;
  bool is_carried(Id id) const;
  Id copy(Id root);

  Handover& handover_;
  Graph& traced_;
  Stage stage_;
  Id folded_;
  Graph graph_;
  /// By node of the trace.
  std::vector<Id> copies_;
  std::vector<Field> operands_;
  std::vector<Field> fields_;
};

/// Whether a unit holds the whole of each of these groups.
bool holds(Extents unit, Extents group);

}  // namespace lanewise
