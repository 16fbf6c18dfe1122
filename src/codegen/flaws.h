// Where a device's arithmetic departs from IEEE 754: how that is found, and how it is corrected.
#pragma once

#include <cstdint>
#include <string>

#include "ir/graph.h"
#include "lanewise/error.h"

namespace lanewise {

class Runtime;

/// The flaws of one float type. Add also stands for Sub, and Lt for every comparison.
class FloatFlaws {
 public:
  /// Not correctly rounded. An unfused Fma is.
  bool is_inexact(Op op) const { return (inexact_ & bit(op)) != 0; }
  /// Takes or gives zero in place of a subnormal.
  bool flushes(Op op) const { return (flushing_ & bit(op)) != 0; }
  bool has(Op op) const { return is_inexact(op) || flushes(op); }
  bool any() const { return (inexact_ | flushing_) != 0; }

  void set_inexact(Op op) { inexact_ |= bit(op); }
  void set_flushing(Op op) { flushing_ |= bit(op); }

 private:
  static uint64_t bit(Op op) { return uint64_t{1} << static_cast<int>(op); }

  uint64_t inexact_ = 0;
  uint64_t flushing_ = 0;
};

struct Flaws {
  FloatFlaws float32;
  FloatFlaws float64;
  bool has_float64 = true;

  FloatFlaws of(DType type) const {
    return type == DType::Float32 ? float32 : type == DType::Float64 ? float64 : FloatFlaws();
  }
};

/// Runs each primitive on some thousands of operands, and compares with the host. Until it returns,
/// the device's `compile` must correct nothing.
Flaws probe(Runtime& device, bool has_float64);

/// Such as "corrected in float32: inexact sqrt, subnormals flushed by fma".
std::string describe(const Flaws& flaws);

/// The same graph for a flawed device. It needs correctly rounded Add and Mul, and a Div and Sqrt
/// with 20 good bits; it uses no wider type. Casts are left as they are.
Graph correct(const Graph& graph, const Flaws& flaws);

struct NeedsFloat64 : TypeError {
  NeedsFloat64() : TypeError("the kernel needs float64 arithmetic, which the device lacks") {}
};

/// The same graph with integers in place of float64. Throws NeedsFloat64 if it computes with one.
Graph without_float64(const Graph& lowered);

/// Whether a cast may be left to the language's own conversion.
bool is_plain(const CastSpec& spec, const Flaws& flaws);

}  // namespace lanewise
