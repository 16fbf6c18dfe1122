// A straight-line program: small records in a vector, merged when equal.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "ir/scope.h"
#include "lanewise/dtype.h"
#include "math/format.h"

namespace lanewise {

// Arithmetic is on the machine types: int32, int64, uint32, uint64, float32 and float64. A Bool
// node is a predicate, never memory. A node of any narrower dtype is only loaded, stored, looked
// up, bitcast or cast.
enum class Op : uint8_t {
  // Leaves.
  Constant,
  IndexLow,  // the two halves of the element's index in memory order
  IndexHigh,

  // Leaves of a trace, which the schedule replaces.
  Argument,
  Position,  // the tensor's place in its list
  Index,     // the element's logical index
  Size,      // the length of an axis
  Each,      // no value: its scope and width say what a reduction takes one term from

  // Leaves of a program.
  Load,
  Offset,    // an index, from the strides of an operand without memory
  Field,     // one of the item's fields in the table
  HostWord,  // one of the words that the host has computed
  Chunk,     // the chunk's index in its item
  Code,      // each of 0 to 255, while a lookup table is filled

  // Primitives. Integers wrap; a shift count is below the width; a divisor is neither 0 nor -1.
  Add,
  Sub,
  Mul,
  Div,
  Fma,
  Sqrt,
  Neg,  // floats
  Abs,
  Min,  // integers
  Max,
  And,
  Or,
  Xor,
  Not,
  Shl,
  Shr,
  Eq,
  Ne,
  Lt,
  Le,
  Select,
  Bitcast,  // also between uint32 and a narrower type, whose bits it holds zero-extended
  Convert,  // as static_cast, between machine types and in range
  Lookup,   // (entry, code): what `entry` is where Code is `code`
  Read,     // (address)

  // Named nodes, which lowering expands unless the back end claims them.
  Cast,  // (x, noise)
  Call,  // a function of src/math

  // Parts of the last axis, which the schedule moves to the leaves.
  Part,    // (x): its elements in the window
  Splice,  // (base, x): base, but with x in the window

  // Reductions, whose own scope is what they reduce to. In a trace the second operand is an Each.
  Request,  // (x). It becomes the next two, given the shapes
  Sum,      // (x)
  Largest,  // the same. In a program it takes unsigned integers

  // Effects.
  Skip,   // (condition): nothing else happens
  Store,  // (x)
  Raise,  // (address, value, condition): written if the condition holds for any element, or row
  Write,  // (address, value, condition): once for each chunk
};

constexpr bool is_leaf(Op op) { return op <= Op::Code; }
constexpr bool is_named(Op op) { return op == Op::Cast || op == Op::Call; }
constexpr bool is_part(Op op) { return op == Op::Part || op == Op::Splice; }
constexpr bool is_reduction(Op op) { return op >= Op::Request && op <= Op::Largest; }
constexpr bool is_effect(Op op) { return op >= Op::Skip; }
constexpr bool is_narrow(DType type) { return type != DType::Bool && size_of(type) < 4; }

// What a Node::imm may hold. See there.
inline constexpr uint64_t kLinear = 1 << 8;
inline constexpr int kWindowShift = 40;
inline constexpr uint64_t kDetached = 1;
inline constexpr uint64_t kSeldom = 1;
inline constexpr uint64_t kModerate = 1;
inline constexpr uint64_t kUncorrected = 1 << 16;
inline constexpr int kTieShift = 8;

/// Which operand of a clamp gets the gradient where x equals a bound.
enum class Tie : uint8_t { Both, X, Bound };

using Id = int;
inline constexpr Id kNone = -1;

struct Node {
  Op op;
  DType type;
  std::array<Id, 3> in{kNone, kNone, kNone};
  /// A number whose meaning depends on `op`, and otherwise zero. Nodes merge only if it is equal.
  ///
  ///   Constant      its bits
  ///   Argument      the slot. With kAddressOf (schedule/schedule.h) the host reads the tensor's
  ///                 address, rather than a number. In a function that codegen/correct.cpp expands
  ///                 alone: which operand of the call
  ///   Index         the axis, counted from the last; or kLinear, for all axes in row-major order.
  ///                 In a recording: kLinear, or the body's own axis as an int32 in the upper half
  ///   Size          the axis, counted from the last
  ///   Load, Offset  the program's operand
  ///   Store         the same; in the host's graph, which word
  ///   Field         which field
  ///   HostWord      which word
  ///   Cast          the rounding and the saturation, as cast_imm packs them. kUncorrected asks for
  ///                 the device's bare instruction, for the verifier
  ///   Call          the Function. From kTieShift up its Tie, so that a relu and a clamp of one
  ///                 value stay two
  ///   Part, Splice  in a recording, partition * kMostParts + part (trace/parts.cpp); in a trace,
  ///                 which of its windows
  ///   Request       which of the recording's requests
  ///   Sum, Largest  over a whole list: its number among such reductions, the same in every
  ///                 signature. Lowering parts shifts that up, and counts the windows below it. A
  ///                 Sum of backends/cpu/shortcut.cpp has a mark that keeps it from merging
  ///   Mul           kDetached for a product with one, through which no gradient passes
  ///   Div           kModerate for a moderate_quotient (math/approximation-inl.h)
  ///   Select        kSeldom if its first choice is seldom taken, and so is worth a branch
  ///
  /// Once parts are lowered, a leaf has from kWindowShift up the number of the window it reads.
  uint64_t imm = 0;
  /// Given for a leaf, a reduction and a Store. Graph::add works it out for the others.
  Scope scope{};
  /// The length of its rows, in a kernel with parts. Given for a leaf and for a part.
  int64_t width = kAnyWidth;
  /// The longest chain of reductions behind it, itself included.
  int depth = 0;
  /// Whether it needs the elements in logical order: it is made from a group's value or an Index.
  bool is_grouped = false;
};

/// What a value has one element for, when it is a result or is reduced. A reduction's value keeps
/// its scope. Anything else is broadcast to the elements, as a call's inputs are.
Scope domain_of(const Node& node);

class Graph {
 public:
  static constexpr int kMaxNodes = 1 << 16;

  /// Folds constants and drops what is exactly a no-op, so the result may be an existing node.
  Id add(Node node);
  Id add(Op op, DType type, Id a, Id b = kNone, Id c = kNone) { return add({op, type, {a, b, c}}); }
  Id leaf(Op op, DType type, uint64_t imm = 0, Scope scope = {}) {
    return add({op, type, {kNone, kNone, kNone}, imm, scope});
  }
  Id constant(DType type, uint64_t bits) { return leaf(Op::Constant, type, bits); }

  const Node& operator[](Id id) const { return nodes_[id]; }
  Id size() const { return static_cast<Id>(nodes_.size()); }
  bool is_constant(Id id, uint64_t bits) const {
    return nodes_[id].op == Op::Constant && nodes_[id].imm == bits;
  }
  bool contains(Op op) const;
  std::vector<Id> effects() const;

  /// Marks what the roots need. It does not look behind a node for which `stops` holds.
  std::vector<bool> needed_by(std::span<const Id> roots,
                              const std::function<bool(Id)>& stops = {}) const;

 private:
  Id simplify(const Node& node);
  Id half_of(Id joined, bool high) const;

  std::vector<Node> nodes_;
  std::map<std::tuple<Op, DType, std::array<Id, 3>, uint64_t, Scope, int64_t>, Id> known_;
};

/// A reduction's second operand, in a trace.
inline Id each_of(Graph& graph, Domain terms) {
  return graph.add(
      {.op = Op::Each, .type = DType::Bool, .scope = terms.scope, .width = terms.width});
}

/// Visits in order the nodes that the roots need, each with its operands replaced by what `emit`
/// returned for them, and gives what it returned for the roots.
std::vector<Id> rewrite(const Graph& from, std::span<const Id> roots,
                        const std::function<Id(Id, const Node&)>& emit,
                        const std::function<bool(Id)>& stops = {});

/// Whether a node is made from a tensor of nibbles, with no reduction between them.
bool reads_nibbles(const Graph& graph, Id id);

/// The graph without the nodes that no effect needs.
Graph pruned(const Graph& graph);

constexpr uint64_t cast_imm(Rounding rounding, bool saturate) {
  return static_cast<uint64_t>(rounding) << 1 | static_cast<uint64_t>(saturate);
}

inline CastSpec cast_spec(const Graph& graph, const Node& cast) {
  return {graph[cast.in[0]].type, cast.type, static_cast<Rounding>(cast.imm >> 1),
          (cast.imm & 1) != 0};
}

/// A primitive's result from its operands' bits. `from` is the type of its first operand.
uint64_t evaluate(const Node& node, DType from, uint64_t a, uint64_t b, uint64_t c);

/// One line, such as "v3: float32 = add v1 v2".
std::string describe(const Graph& graph, Id id);

/// Every node that the roots need, a line each. Equal computations give equal text.
std::string describe(const Graph& graph, std::span<const Id> roots);

/// Adds the primitives that a named node stands for.
Id expand(Graph& graph, const Node& named);

}  // namespace lanewise
