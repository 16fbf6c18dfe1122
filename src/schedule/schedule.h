// A kernel for one signature, cut into launches. Nothing here has seen a tensor.
#pragma once

#include <limits>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/backend.h"
#include "ir/program.h"

namespace lanewise {

/// Scratch memory in which one stage leaves something for a later one.
struct Buffer {
  enum class Holds : uint8_t {
    Carried,  // for each item, the words that the prologue has computed
    Values,   // a finished reduction, for each part of `to`
    // The terms of a reduction that no one workgroup can finish, for a later stage to fold:
    Chunks,  // one for each chunk of a flat stage
    Bands,   // one row for each band of a grouped stage
    Parts,   // one for each part of `from`
  };

  Holds holds;
  DType type = DType::UInt64;
  Op op = Op::Sum;
  Scope from{};
  Scope to = Scope::item();
  /// If `to` spans the list: the reduction's number, by which all signatures share the buffer, and
  /// the round in which its terms are made.
  int total = -1;
  int round = 0;
  /// Of the rows that its terms come from.
  int64_t width = kAnyWidth;

  auto operator<=>(const Buffer&) const = default;
};

/// What the planner writes into one field of each item of a table.
struct Field {
  enum class Source : uint8_t {
    Slot,      // the address of the item's tensor
    Buffer,    // the address of the item's part of a buffer
    Position,  // the item's place in the list
    Size,      // the item's size along an axis
    // Operands without memory, whose offset is the element's index:
    AxisIndex,
    LinearIndex,
    MemoryIndex,
  };
  Source source;
  /// The slot, the buffer or the axis.
  int index = 0;
  /// For an operand of a kernel with parts: where the stage's rows lie in its own.
  Window window{};

  bool operator==(const Field&) const = default;
};

/// One launch over the items of a signature.
struct Stage {
  static constexpr int kPrologue = -1;
  static constexpr int kLastRound = std::numeric_limits<int>::max();

  /// Complete but for its walk.
  Program program{};
  /// The operands come first.
  std::vector<Field> fields{};
  /// How many reductions over the whole list come before it. All signatures end a round before any
  /// begins the next.
  int round = 0;
  /// It runs once for the call, at the end of its round.
  bool is_once = false;
  /// The buffer whose terms are its elements, or -1.
  int folds = -1;
  /// The length of the rows that it walks.
  int64_t width = kAnyWidth;
  /// If grouped: the group that a unit must hold, or none if it has only short runs; and the
  /// leading axes down which it sums columns.
  Extents unit{};
  uint32_t column_axes = 0;
  bool has_columns = false;

  /// Guarded by setup_mutex().
  mutable std::map<std::pair<const Runtime*, Walk>, std::shared_ptr<const Executable>> compiled{};
};

struct Result {
  /// What it has one element for.
  Scope domain;
  DType dtype;
  /// For a gradient: the slot whose shape and layout it has; whether this item has one at all; and
  /// an earlier result that is the same tensor, or -1.
  int like = -1;
  bool is_present = true;
  int same_as = -1;
  /// Of the rows that its elements, or its groups, make up.
  int64_t width = kAnyWidth;
};

/// What a schedule does with a slot.
struct Use {
  bool is_read = false;
  bool is_written = false;
  /// A tensor that is written while a later stage is yet to read tensors, so it cannot be in place.
  bool is_written_early = false;
  /// A scalar that each item writes, and whether they write different values.
  bool is_written_by_items = false;
  bool differs_by_item = false;
  /// A flag that elements raise.
  bool is_raised = false;
  /// A scalar that takes a total.
  bool is_written_once = false;
  /// A tensor with one element for each of these groups, in rows of this width.
  Extents block{};
  int64_t width = kAnyWidth;
};

/// The schedules of one call must agree on its reductions over the whole list.
enum class Variant : uint8_t {
  Plain,
  /// For when the plain ones differ: each such reduction has a round to itself, whether this
  /// signature needs it or not, and every scalar is read before any is written.
  Lockstep,
  /// The lists are empty, so only the stages that run once are left.
  NoItems,
};

struct Schedule {
  /// Evaluated on the host before each launch. It stores the host words, and after them a condition
  /// and its subject for each check.
  Graph numbers;
  int host_words = 0;
  struct Check {
    int parameter;
    DType type;
    std::string need;
  };
  std::vector<Check> checks;

  /// In the order in which they run.
  std::vector<Stage> stages;
  std::vector<Buffer> buffers;
  int carried_words = 0;

  std::vector<Result> results;
  /// By slot.
  std::vector<Use> uses;
  /// The written slot whose memory order the elements follow, or -1.
  int leader = -1;
  /// The arithmetic from the totals to what is written once, as text. One signature runs it for
  /// all.
  std::string ending;

  bool has_prologue() const { return !stages.empty() && stages[0].round == Stage::kPrologue; }
};

/// In an Argument's imm, for the host: the tensor's address, rather than a number.
inline constexpr uint64_t kAddressOf = uint64_t{1} << 32;

struct Output;

/// Of the current trace, which has these results.
Schedule make_schedule(std::span<const Output> outputs, int first_result, Variant variant);

}  // namespace lanewise
