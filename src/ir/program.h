// What a back end compiles: a graph, and the way in which it walks a table of rows.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace lanewise {

// The tree of a sum. Element i of a chunk is added to lane i % kSumLanes, in order; then
// neighbouring lanes are added, then neighbouring pairs, and so on. The chunks' sums are added in
// the same way, as one long chunk.
inline constexpr int kSumLanes = 1024;
inline constexpr int kSumChunk = 8192;

/// A tiled walk takes squares of this side from the first two dimensions.
inline constexpr int kTileSide = 64;

/// How an operand's elements lie along the walk, in runs of Walk::vector elements.
enum class Access : uint8_t {
  Dense,       // element i is at offset i
  Vector,      // a run is contiguous, and starts at a multiple of its length
  Splat,       // a run is one element
  Transposed,  // as Vector, but along the second dimension
  Gather,      // no pattern
};

/// What a program may assume of every row. Dimensions count from the innermost.
struct Walk {
  std::vector<Access> access;
  /// Zero if every operand is dense.
  int rank = 0;
  int vector = 4;
  bool tiled = false;
  /// Some index or offset of a strided row needs more than 31 bits.
  bool wide = false;
  /// The table has one row.
  bool single = false;

  auto operator<=>(const Walk&) const = default;
};

/// A table is a run of 64-bit words:
///
///     for each row: the number of its first chunk
///     for each row: its element count; the table index of its group's words; its columns;
///                   a size and a divider for each dimension; each strided operand's strides
///     for each group: its words
///
/// The operands' addresses are the first columns.
struct Program {
  static constexpr int kCountWord = 0;
  static constexpr int kGroupWord = 1;

  Graph graph;
  /// Bytes an element.
  std::vector<int> operands;
  int columns = 0;
  int group_words = 0;
  /// Without elements, a program only reads and writes scalars.
  bool has_elements = false;
  /// Each row is one chunk, however long.
  bool whole_rows = false;
  Walk walk;

  bool has_reductions() const { return graph.contains(Op::Sum) || graph.contains(Op::Largest); }

  static int column_word(int column) { return 2 + column; }
  int size_word(int dimension) const { return column_word(columns) + 2 * dimension; }
  int divider_word(int dimension) const { return size_word(dimension) + 1; }
  int stride_word(int operand, int dimension) const {
    int word = size_word(walk.rank) + dimension;
    for (int k = 0; k < operand; ++k) word += walk.access[k] == Access::Dense ? 0 : walk.rank;
    return word;
  }
  int item_words() const { return stride_word(static_cast<int>(operands.size()), 0); }
};

/// For n below 2^31, n / size is (mulhi(n, low word) + n) >> high word.
constexpr uint64_t divider_for(uint64_t size) {
  uint64_t shift = 0;
  while ((uint64_t{1} << shift) < size) ++shift;
  if (shift > 31) return 0;
  return shift << 32 | ((((uint64_t{1} << shift) - size) << 32) / size + 1);
}

/// When a node of a program is computed.
enum class Section : uint8_t {
  Head,   // once for a chunk, before its elements
  Table,  // for each of 256 codes
  Body,   // for each element
  Tail,   // once for a chunk, after its reductions
};

inline Section section_of(const Node& node) {
  if (is_reduction(node.op) || (node.depends & kOnElement) != 0) return Section::Body;
  if ((node.depends & kOnReduction) != 0) return Section::Tail;
  return (node.depends & kOnCode) != 0 ? Section::Table : Section::Head;
}

}  // namespace lanewise
