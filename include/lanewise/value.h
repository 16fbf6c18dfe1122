// The value that a kernel's body computes with. Running the body once records its graph.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "lanewise/dtype.h"

namespace lanewise {

/// One element of a tensor, or a scalar. It is valid only while the body that made it runs.
///
/// Types promote as in PyTorch. Floats of up to 32 bits compute in float32 and round when stored
/// or cast; integers wrap. Expressions of numbers alone are evaluated on the host in 64 bits.
class Value {
 public:
  /// The weaker of two values of one kind takes the other's dtype. A Total is a reduction over
  /// whole tensors.
  enum class Strength : uint8_t { Number, Scalar, Total, Tensor };

  /// An argument that the caller left out.
  Value() = default;
  Value(bool constant);
  template <std::floating_point T>
  Value(T constant) : Value(number(static_cast<double>(constant))) {}
  template <std::signed_integral T>
  Value(T constant) : Value(number(static_cast<int64_t>(constant))) {}
  template <std::unsigned_integral T>
  Value(T constant) : Value(number(static_cast<uint64_t>(constant))) {}
  Value(int node, DType dtype, Strength strength, int parameter = -1);

  bool present() const { return node_ >= 0; }
  DType dtype() const { return dtype_; }
  Strength strength() const { return strength_; }
  /// The place among the kernel's parameters, or -1 for a computed value.
  int parameter() const { return parameter_; }
  int node() const;

  /// The value of a bool or integer that is known while tracing.
  std::optional<int64_t> constant() const;

  /// Only a constant can steer an `if`; any other value throws, and points to `where`.
  explicit operator bool() const;

 private:
  static Value number(double constant);
  static Value number(int64_t constant);
  static Value number(uint64_t constant);

  int node_ = -1;
  uint32_t trace_ = 0;
  int16_t parameter_ = -1;
  DType dtype_ = DType::Float32;
  Strength strength_ = Strength::Number;
};

Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
/// True division: integers give float32.
Value operator/(Value a, Value b);
Value operator-(Value x);
/// For integers, as in Python. A zero divisor gives zero.
Value floor_divide(Value a, Value b);
Value remainder(Value a, Value b);

Value operator==(Value a, Value b);
Value operator!=(Value a, Value b);
Value operator<(Value a, Value b);
Value operator<=(Value a, Value b);
Value operator>(Value a, Value b);
Value operator>=(Value a, Value b);

Value operator&(Value a, Value b);
Value operator|(Value a, Value b);
Value operator^(Value a, Value b);
Value operator~(Value x);
Value operator!(Value x);
/// A count that is negative or past the width shifts every bit out.
Value operator<<(Value x, Value count);
Value operator>>(Value x, Value count);

/// `a = a + b`, and so on. They change the variable, never a tensor: `assign` does that.
inline Value& operator+=(Value& a, Value b) { return a = a + b; }
inline Value& operator-=(Value& a, Value b) { return a = a - b; }
inline Value& operator*=(Value& a, Value b) { return a = a * b; }
inline Value& operator/=(Value& a, Value b) { return a = a / b; }
inline Value& operator&=(Value& a, Value b) { return a = a & b; }
inline Value& operator|=(Value& a, Value b) { return a = a | b; }
inline Value& operator^=(Value& a, Value b) { return a = a ^ b; }
inline Value& operator<<=(Value& x, Value count) { return x = x << count; }
inline Value& operator>>=(Value& x, Value count) { return x = x >> count; }

Value where(Value condition, Value a, Value b);
/// NaN if either is NaN, and `a` if they are equal.
Value min(Value a, Value b);
Value max(Value a, Value b);
Value abs(Value x);
/// -1, 0 or 1; NaN for NaN.
Value sign(Value x);
/// |x| with the sign of `other`. A NaN that the body has computed counts as positive.
Value copysign(Value x, Value other);
Value isnan(Value x);
Value isinf(Value x);
Value isfinite(Value x);
/// Replaces NaN and the infinities, which by default become the ends of the range of x's dtype.
Value nan_to_num(Value x, Value nan = 0.0, Value posinf = {}, Value neginf = {});
/// To the nearest integer, ties to even.
Value round(Value x);
Value floor(Value x);
Value ceil(Value x);
Value trunc(Value x);

/// a * b + c, rounded once. Nothing else is ever fused.
Value fma(Value a, Value b, Value c);
/// From `start` at weight 0 to `end` at weight 1, exact at both.
Value lerp(Value start, Value end, Value weight);
Value sqrt(Value x);
Value rsqrt(Value x);
Value exp(Value x);
Value exp2(Value x);
Value expm1(Value x);
Value log(Value x);
Value log2(Value x);
Value log1p(Value x);
/// For floats, with C's special cases. Integers wrap, and a fraction that they give is zero.
Value pow(Value x, Value exponent);
Value sin(Value x);
Value cos(Value x);
Value erf(Value x);

/// One rounding: toward zero by default for an integer result, and nearest-even otherwise.
/// Stochastic rounding takes 32 bits of `noise`, by default `random_bits(0)`.
Value cast(Value x, DType dtype, std::optional<Rounding> rounding = {}, bool saturate = false,
           Value noise = {});
/// `x` as the computation holds it beside `other`: converted, but not rounded to a storage type.
Value promote(Value x, Value other);
Value bitcast(Value x, DType dtype);

/// The element's index in the output's memory order, as uint64.
Value element_index();
/// The tensor's place in its list, as uint32.
Value tensor_index();
/// Hashes an integer into a uint32 state: one round for up to 32 bits, two for 64.
Value mix(Value state, Value integer);
/// uint32 noise from a seed, the tensor's index and the element's index.
Value random_bits(Value seed);
/// The element's logical index along an axis, as int64. A negative axis counts from the last.
Value index(int axis);
/// A float32 in [0, 1), from an integer seed and the element's logical index.
Value uniform(Value seed);

/// `x`, but no gradient passes through it.
Value detach(Value x);

/// Whether a reduction spans the whole list or one tensor.
enum class Over : uint8_t { All, Tensor };

/// Sums follow one fixed tree on every device. Floats add in `accumulator()`, integers in 64 bits.
Value sum(Value x, Over over = Over::All);
/// The largest element, for floats in `accumulator()`: NaN if any is NaN. Of no elements it is the
/// type's lowest value, or zero for `amax(abs(x))` of floats.
Value amax(Value x, Over over = Over::All);
Value amin(Value x, Over over = Over::All);
/// The sum, over the count. Integers give a float.
Value mean(Value x, Over over = Over::All);
/// float64 if any tensor of the call is float64, and otherwise float32.
DType accumulator();

/// The elements of a tensor that a reduction takes together.
class Group {
 public:
  /// Whole axes. A negative one counts from the last.
  static constexpr Group axis(int axis) { return Group({axis}, 1, 0, 0); }
  static Group axes(std::span<const int> axes);
  static Group axes(std::initializer_list<int> axes) { return Group::axes(std::span(axes)); }
  /// Runs along the last axis, or rectangles of the last two. The sides are powers of two, and the
  /// last block along an axis may be short.
  static Group block(int64_t width);
  static Group block(int64_t height, int64_t width);

  /// None for blocks.
  std::span<const int> whole_axes() const { return std::span(axes_).first(count_); }
  /// Zero for a side that was not given.
  int64_t height() const { return height_; }
  int64_t width() const { return width_; }

  auto operator<=>(const Group&) const = default;

 private:
  using Axes = std::array<int, 32>;
  constexpr Group(Axes axes, size_t count, int64_t height, int64_t width)
      : axes_(axes), count_(count), height_(height), width_(width) {}

  Axes axes_;
  size_t count_;
  int64_t height_;
  int64_t width_;
};

inline constexpr Group kRow = Group::axis(-1);

/// One value for each group. That of a row or a block may be used by its elements, and reduced
/// again; that of other axes is a result only. Floats keep their dtype and add by a balanced tree.
Value sum(Value x, const Group& group);
Value mean(Value x, const Group& group);
Value amax(Value x, const Group& group);
Value amin(Value x, const Group& group);
/// Says that a tensor parameter has one element for each block, and gives the block's.
Value per_block(Value parameter, const Group& block);

/// Equal parts of the last axis. Interleaved ones take turns by element. In a kernel with parts the
/// tensors may differ in their last axis.
std::vector<Value> split(Value x, int64_t parts, bool interleaved = false);
/// Each width is a constant; or -1, for what is left; or a tensor's value, for the width of that.
std::vector<Value> split(Value x, std::span<const Value> widths, bool interleaved = false);
inline std::vector<Value> split(Value x, std::initializer_list<Value> widths,
                                bool interleaved = false) {
  return split(x, std::span(widths), interleaved);
}
/// Joins values along the last axis. A row's value is a part of one element.
Value concat(std::span<const Value> parts, bool interleaved = false);
inline Value concat(std::initializer_list<Value> parts, bool interleaved = false) {
  return concat(std::span(parts), interleaved);
}

/// Writes to a parameter in place. A scalar parameter takes a value that does not vary by element:
/// it is computed once per tensor before the elements, or after them if it uses a reduction.
void assign(Value parameter, Value value);
/// Sets a one-element flag to 1 if the condition holds anywhere. It is never cleared.
void raise_if(Value condition, Value flag);
/// Like an early return: if the scalar is not zero, nothing that follows is written.
void skip_if(Value condition);

/// Refuses the call unless a condition on numbers holds: "lr is -1, but <need>". A condition that
/// only the device can see is not checked.
void require(Value condition, Value subject, std::string_view need);
/// Refuses a parameter's dtype: "x has dtype int32, but <need>".
[[noreturn]] void refuse_dtype(Value subject, std::string_view need);

}  // namespace lanewise
