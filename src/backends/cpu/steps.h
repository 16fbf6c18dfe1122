// The CPU interprets a graph over tiles that stay in L1. A step computes one node for one tile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace lanewise::cpu {

/// Steps take whole packs of elements, so none needs a loop for what is left over.
inline constexpr size_t kPack = 32;
inline constexpr size_t kCodes = 256;

/// A node's values for a tile. A predicate is 32 bits, all set or all clear.
struct Register {
  std::byte* data;
  /// Bytes from one pack to the next: zero for a value that is the same for every element.
  size_t advance;
  /// Further bytes after each row. They let a step work in a tensor whose rows lie apart, or
  /// repeat.
  ptrdiff_t gap = 0;
};

/// What a step covers. Where no register has a gap, the whole tile is one row.
struct Packs {
  size_t in_row;
  size_t rows = 1;
};

/// With each pack a step prefetches two lines from here, so that memory works while it computes.
struct Ahead {
  std::byte* data;
  size_t advance;
};

constexpr int bytes_of(DType type) { return type == DType::Bool ? 4 : size_of(type); }

struct Step;
using StepFunction = void (*)(const Step& step, const Register* registers, Packs packs,
                              Ahead ahead);

struct Step {
  StepFunction run;
  Id out;
  std::vector<Id> in;
};

/// Gives each of `rows` dense rows of `count` terms one value, by a balanced tree over neighbours.
/// `work` has room for the terms. It may be the terms themselves, and then so may `values`. Up to a
/// pack past the terms is read, and ignored.
using Fold = void (*)(const void* terms, void* values, void* work, size_t rows, size_t count);
/// Combines each of `rows` dense rows of `count` terms, in order, into one such row of `sums`.
using Accumulate = void (*)(const void* terms, void* sums, size_t rows, size_t count);

/// A node of a pattern.
struct Term {
  Op op;
  /// Of the first operand.
  DType type;
  /// A term without operands stands for any value, and a Mul with one for a square.
  int operands;
};

/// A small tree of 32-bit nodes that runs as one step, and so stays in the CPU's registers.
struct Fusion {
  /// Each is followed by its operands.
  std::vector<Term> terms;
  StepFunction run;
};

enum class Target : uint8_t { Avx512, Avx2, Neon, Portable };
inline constexpr int kTargetCount = 4;

Target current_target();

/// The one conversion beyond the machine types that every SIMD target has in hardware.
constexpr bool is_float16_nearest(const CastSpec& spec) {
  return spec == CastSpec{DType::Float32, DType::Float16, Rounding::NearestEven, false} ||
         spec == CastSpec{DType::Float16, DType::Float32, Rounding::NearestEven, false};
}

StepFunction primitive_step(Target target, Op op, DType from, DType to);
/// The larger ones come first.
std::vector<Fusion> fusions(Target target);
/// Of (x, low, high) it makes one predicate for the whole tile: whether each x is zero, or has a
/// magnitude above `low` and at most `high`. As a lookup does, it takes only one row.
StepFunction magnitude_test(Target target, DType type);
/// Copies elements, zero-extending or truncating each to another size.
StepFunction resize_step(Target target, int from_bytes, int to_bytes);
/// From float32 or float64 to any integer type.
StepFunction truncation_step(Target target, DType from, DType to);
Fold fold_for(Target target, Op op, DType type);
Accumulate accumulate_for(Target target, Op op, DType type);
/// These two give null for what must be expanded into primitives.
StepFunction function_step(Target target, const Node& call);
StepFunction cast_step(Target target, const CastSpec& spec);

}  // namespace lanewise::cpu
