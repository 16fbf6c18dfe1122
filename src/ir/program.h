// What a back end compiles: a graph, and the way in which it walks a table of items.
#pragma once

#include <cstdint>
#include <vector>

#include "core/recycled.h"
#include "ir/graph.h"

namespace lanewise {

/// The threads of a workgroup. It is also the size of a lookup table.
inline constexpr int kWorkgroup = 256;

// The tree of a sum over a tensor. Element i of a chunk is added to lane i % kSumLanes, in order;
// then neighbouring lanes are added, then neighbouring pairs, and so on. The chunks' sums are added
// in the same way, as one long chunk.
inline constexpr int kSumLanes = 1024;
inline constexpr int kSumChunk = 8192;
/// In a flat program, the scope of what is computed once for each chunk.
inline constexpr Scope kChunkScope = Scope::group({13});

/// A run of up to 2^10 elements is short: any workgroup that holds a part of it can hold it all.
inline constexpr int kShortRun = 10;

constexpr bool is_short_run(Extents group) {
  return group.width <= kShortRun && group.height == 0 && group.outer == 0;
}

/// A walk in patches takes squares of this side from the first two dimensions.
inline constexpr int kPatchSide = 64;

/// A tensor that a program loads or stores.
struct OperandFormat {
  /// The width of an element. Zero for an operand that has only strides: see Op::Offset.
  int bits;
  /// It has one element for each group of this size.
  Extents extents{};

  /// Rounded up. Only a grouped program has operands of four bits: see core/nibbles.h.
  int bytes() const { return (bits + 7) / 8; }
  bool is_nibble() const { return bits == 4; }
};

/// How an operand's elements lie along the walk, in vectors of Walk::vector elements.
enum class Access : uint8_t {
  Dense,       // element i is at offset i
  Vector,      // a vector is contiguous, and starts at a multiple of its length
  Repeated,    // as Vector, and the same for every row, as a weight is
  Splat,       // a vector is one element
  Transposed,  // as Vector, but along the second dimension
  Gather,      // no pattern
};

/// How a grouped program cuts an item. It sees the item as planes of `height` rows of `width`
/// elements. A *unit* is a rectangle within which all of the program's rows and blocks end: a row,
/// a piece of one, or a square. A *task* is a band of rows that is one unit wide.
struct Units {
  /// Cut down to the size of the items, but a row stays Extents::kWhole.
  Extents extents{};
  /// The threads that share a unit. A workgroup has as many tasks as fit.
  int threads = 1;
  /// A thread holds this many vectors, of each of this many units.
  int vectors = 1;
  int rows = 1;
  /// Without columns: how many times over, down the item.
  int turns = 1;
  /// With columns: whether it has the registers to load each turn's vectors during the one before.
  bool loads_early = false;
  /// Without turns: it asks the cache for the row so far below its own, which is another task's.
  int rows_ahead = 0;
  /// How many workgroups should fit side by side on a processor. Zero leaves it to the compiler.
  int workgroups = 0;
  /// Whether they fit only if each sweep starts again from the words that were loaded.
  bool is_tight = false;
  /// Whether that is the whole unit. If not, each pass loops over the pieces of it.
  bool is_resident = true;
  /// If not: enough bits to count the pieces.
  int levels = 0;
  /// Whether every item's width is a multiple of Walk::vector.
  bool has_whole_vectors = false;
  /// Whether it is even a multiple of what a unit's threads take at once, so that none is idle.
  bool is_filled = false;
  /// The dimension that is the items' second last axis, if an operand has squares; else zero.
  int square_dimension = 0;

  auto operator<=>(const Units&) const = default;
};

/// What a program may assume of every item. Dimensions count from the innermost.
struct Walk {
  /// By operand.
  Recycled<Access> access;
  /// Zero if every operand is dense.
  int rank = 0;
  /// The neighbouring elements that a thread takes together.
  int vector = 4;
  /// Some operand is transposed, so a chunk is a square of the first two dimensions.
  bool in_patches = false;
  /// Some index or offset of a strided item needs more than 31 bits.
  bool wide = false;
  /// The table has one item.
  bool single = false;
  /// For a grouped program. Its first dimension is the last axis, and the others count the rows.
  Units units{};
  /// It assumes nothing of the sizes or the strides: see plan/general.h.
  bool is_general = false;

  auto operator<=>(const Walk&) const = default;
};

/// A table is a run of 64-bit words:
///
///     for each item: the number of its first chunk
///     for each item: its count; the table index of its host words; its fields; if grouped, a Cut;
///                    a size and a divider for each dimension; each strided operand's strides
///     for each set of host words: those words
///
/// A chunk is what one workgroup takes. The operands' addresses are the first fields.
struct Program {
  enum class Kind : uint8_t {
    Scalars,  // it has no elements, and only reads and writes scalars
    Flat,     // it takes the elements in memory order; a reduction covers one chunk
    Fold,     // as Flat, but an item is one chunk however long: the partial results of another
    Grouped,  // it takes the elements in logical order, by Units; the item's count is its tasks
  };

  /// How a grouped program's item is cut into tasks. They count across, then down, then by plane.
  enum class Cut : uint8_t {
    Height,  // the rows of a plane
    Planes,
    Band,    // the rows of a task
    Across,  // the tasks beside each other, and the divider for that
    AcrossDivider,
    Down,  // the bands of a plane, and the divider for that
    DownDivider,
    Words,
  };

  static constexpr int kCountWord = 0;
  static constexpr int kHostWordsWord = 1;

  Kind kind = Kind::Scalars;
  Graph graph;
  std::vector<OperandFormat> operands;
  int fields = 0;
  int host_words = 0;
  Walk walk;

  bool has_reductions() const { return graph.contains(Op::Sum) || graph.contains(Op::Largest); }

  // Where each word lies among those of an item.
  static int field_word(int field) { return 2 + field; }
  int cut_word(Cut which) const { return field_word(fields) + static_cast<int>(which); }
  int size_word(int dimension) const {
    return (kind == Kind::Grouped ? cut_word(Cut::Words) : field_word(fields)) + 2 * dimension;
  }
  int divider_word(int dimension) const { return size_word(dimension) + 1; }
  int stride_word(int operand, int dimension) const {
    int word = size_word(walk.rank) + dimension;
    for (int k = 0; k < operand; ++k) word += walk.access[k] == Access::Dense ? 0 : walk.rank;
    return word;
  }
  int item_words() const { return stride_word(static_cast<int>(walk.access.size()), 0); }
};

/// For n below 2^31, n / size is (mulhi(n, low word) + n) >> high word.
constexpr uint64_t divider_for(uint64_t size) {
  uint64_t shift = 0;
  while ((uint64_t{1} << shift) < size) ++shift;
  if (shift > 31 || size == 0) return 0;
  return shift << 32 | ((((uint64_t{1} << shift) - size) << 32) / size + 1);
}

/// When a node of a program that is not grouped is computed.
enum class Section : uint8_t {
  Head,   // once for a chunk, before its elements
  Table,  // for each of 256 codes
  Body,   // for each element
  Tail,   // once for a chunk, after its reductions
};

inline Section section_of(const Node& node) {
  if (is_reduction(node.op) || node.scope.level == Level::Element) return Section::Body;
  if (node.depth > 0 || node.op == Op::Write) return Section::Tail;
  return node.scope.level == Level::Entry ? Section::Table : Section::Head;
}

}  // namespace lanewise
