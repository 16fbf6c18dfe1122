// The CPU interprets a graph over tiles that stay in L1. A step computes one node for one tile.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "graph/graph.h"

namespace lanewise::cpu {

/// Steps take whole blocks of elements, so none needs a loop for what is left over.
inline constexpr size_t kBlock = 32;
inline constexpr size_t kTile = 512;

/// A node's values for a tile. A predicate is 32 bits, all set or all clear.
struct Register {
  std::byte* data;
  /// Bytes from one block to the next: zero for a value that is the same for every element.
  size_t advance;
};

struct Step;
using StepFunction = void (*)(const Step& step, const Register* registers, size_t blocks);

struct Step {
  StepFunction run;
  Id out;
  std::array<Id, 4> in;
};

struct Reducer {
  /// lanes[i] takes in values[i].
  void (*accumulate)(void* lanes, const void* values, size_t count);
  /// Combines a power of two of lanes, neighbours first.
  uint64_t (*fold)(void* lanes, size_t count);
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
/// Two primitives in one pass, or null: `first` feeds `second`, whose other operands follow its.
StepFunction paired_step(Target target, Op first, DType from, Op second, DType to);
/// Copies elements, zero-extending or truncating each to another size.
StepFunction resize_step(Target target, int from_bytes, int to_bytes);
Reducer reducer(Target target, Op op, DType type);
/// These two give null for what must be expanded into primitives.
StepFunction function_step(Target target, const Node& call);
StepFunction cast_step(Target target, const CastSpec& spec);

}  // namespace lanewise::cpu
