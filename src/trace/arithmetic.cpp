// Value's operators and element-wise functions.
#include <bit>
#include <limits>

#include "core/nibbles.h"
#include "ir/convert.h"
#include "ir/machine_type.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

/// Bools count and compare as small integers.
Promoted numeric(Promoted type) {
  return {type.dtype == DType::Bool ? DType::UInt8 : type.dtype, type.strength};
}

Id primitive(Op op, Promoted type, Id a, Id b = kNone, Id c = kNone) {
  return current_graph().add(op, compute_type(type.dtype), a, b, c);
}

/// Wraps a narrow integer's result into its range.
Value result(Promoted type, Id node) {
  if (is_float(type.dtype)) return type.holding(node);
  Graph& graph = current_graph();
  return type.holding(convert(graph, convert(graph, node, type.dtype), compute_type(type.dtype)));
}

Value binary(Op op, Value a, Value b, Promoted type) {
  const Promoted as = numeric(type);
  const Id first = operand(a, as);
  return result(type, primitive(op, as, first, operand(b, as)));
}

Value binary(Op op, Value a, Value b) { return binary(op, a, b, common_type(a, b)); }

/// Whether the integer `x` is one of `type`'s values.
Value fits(Value x, Promoted type) { return cast(cast(x, type.dtype, {}, true), x.dtype()) == x; }

/// Integers compare by their values, even where a scalar does not fit the tensor's dtype.
Value compare(Op op, Value a, Value b) {
  const Promoted type = numeric(common_type(a, b));
  const Promoted truth(DType::Bool, type.strength);
  const Id first = bound(a, type);
  const Value within = truth.holding(primitive(op, truth, first, bound(b, type)));
  if (!is_narrowed(a, type) && !is_narrowed(b, type)) return within;

  const Value wide = is_narrowed(a, type) ? a : b;
  const Value is_within = fits(wide, type);
  if (is_within.constant() == 1) return within;
  // What lies outside a type compares with all of its values as it does with zero.
  const Value zero = Promoted(wide).holding(operand(0, wide));
  const Value outside = is_narrowed(a, type) ? compare(op, a, zero) : compare(op, zero, b);
  return truth.holding(where(is_within, within, outside).node());
}

/// Whether `operand` would wrap `x` into `type`. A number it would refuse instead.
bool may_wrap(Value x, Promoted type) {
  return x.strength() != Value::Strength::Number && is_narrowed(x, type);
}

void refuse_floats(std::string_view operation, Value a, Value b) {
  for (const Value& x : {a, b}) {
    if (is_float(x.dtype())) refuse_dtype(x, text(operation, " needs integers"));
  }
}

void to_common_integers(std::string_view operation, Value& a, Value& b) {
  refuse_floats(operation, a, b);
  const Promoted type = numeric(common_type(a, b));
  a = type.holding(operand(a, type));
  b = type.holding(operand(b, type));
}

Value bitwise(Op op, Value a, Value b) {
  refuse_floats("a bit operation", a, b);
  const Promoted type = common_type(a, b);
  const Id first = operand(a, type);
  return type.holding(primitive(op, type, first, operand(b, type)));
}

Value shift(Op op, Value x, Value count) {
  refuse_floats("a shift", x, count);
  const Promoted type = numeric(common_type(x, count));
  const int last = 8 * size_of(type.dtype) - 1;
  const Value n = type.holding(operand(count, type));
  const Value in_range = may_wrap(count, type) ? (count & last) == count : (n & last) == n;
  if (op == Op::Shr && is_signed(type.dtype)) return binary(op, x, where(in_range, n, last), type);
  return where(in_range, binary(op, x, n & last, type), 0);
}

Value unary(Op op, Value x) {
  const Promoted type = float_type(x);
  return type.holding(primitive(op, type, operand(x, type)));
}

Value extreme(Op op, Function function, Value a, Value b) {
  b.node();  // refuses None, which `call` would take for an operand that is left out
  const Promoted type = common_type(a, b);
  if (is_float(type.dtype)) return call(function, a, b);
  for (Value* x : {&a, &b}) {
    if (may_wrap(*x, type)) *x = type.holding(bound(*x, type));
  }
  return binary(op, a, b, type);
}

Value to_integral(Value x, Rounding rounding) {
  if (!is_float(x.dtype())) return x;
  const DType real = compute_type(x.dtype());
  const FloatFormat format = float_format(real);
  const DType integer = real == DType::Float64 ? DType::Int64 : DType::Int32;
  // Through the sign bit, so that a negative value rounds to -0.
  const Value bits = bitcast(cast(x, real), word_type(real));
  const Value sign_bit = bits & format.sign_bit();
  const Value whole = bitcast(cast(cast(x, integer, rounding), real), word_type(real)) | sign_bit;
  const Value is_small = abs(x) < static_cast<double>(format.min_normal_code());
  return Promoted(x).holding(bitcast(where(is_small, whole, bits), real).node());
}

/// Whether the sign bit is set. A NaN's counts only as it was given, since devices differ in the
/// sign of one that they compute.
Value has_minus(Value x) {
  if (!is_float(x.dtype())) return x < 0;
  constexpr std::array kSigned{DType::Int8, DType::Int16, DType::Int32, DType::Int64};
  const bool has_sign_on_top = !is_nibble(x.dtype()) && !is_exponent_only(x.dtype());
  const bool is_given = x.parameter() >= 0 && has_sign_on_top;
  if (!is_given) x = cast(x, compute_type(x.dtype()));
  const Value is_set = bitcast(x, kSigned[std::countr_zero<unsigned>(size_of(x.dtype()))]) < 0;
  return is_given ? is_set : is_set & !isnan(x);
}

/// By squaring, once for each bit of the exponent.
Value integer_power(Value x, Value exponent, Promoted type) {
  require(exponent >= 0, exponent, "an integer's exponent must not be negative");
  x = type.holding(operand(x, type));
  Value power = type.holding(operand(true, type));
  Value square = x;
  for (int bit = 0; bit < 8 * size_of(exponent.dtype()); ++bit, square = square * square) {
    power = where(((exponent >> bit) & 1) != 0, power * square, power);
  }
  return type.holding(where((exponent < 0) & (abs(x) != 1), false, power).node());
}

}  // namespace

Value operator+(Value a, Value b) { return binary(Op::Add, a, b); }
Value operator*(Value a, Value b) { return binary(Op::Mul, a, b); }
Value operator/(Value a, Value b) { return binary(Op::Div, a, b, float_type(common_type(a, b))); }

Value operator-(Value a, Value b) {
  if (common_type(a, b).dtype == DType::Bool) refuse_dtype(b, "bools do not subtract; use ^ or ~");
  return binary(Op::Sub, a, b);
}

Value operator-(Value x) { return is_float(x.dtype()) ? unary(Op::Neg, x) : false - x; }

Value floor_divide(Value a, Value b) {
  to_common_integers("floor division", a, b);
  if (is_unsigned(a.dtype())) return where(b == 0, 0, binary(Op::Div, a, max(b, 1)));
  const Value trivial = (b == 0) | (b == -1);
  const Value quotient = binary(Op::Div, a, where(trivial, 1, b));
  return where(trivial, a * b, quotient - ((quotient * b != a) & ((a ^ b) < 0)));
}

Value remainder(Value a, Value b) {
  to_common_integers("a remainder", a, b);
  return where(b == 0, 0, a - floor_divide(a, b) * b);
}

Value operator==(Value a, Value b) { return compare(Op::Eq, a, b); }
Value operator!=(Value a, Value b) { return compare(Op::Ne, a, b); }
Value operator<(Value a, Value b) { return compare(Op::Lt, a, b); }
Value operator<=(Value a, Value b) { return compare(Op::Le, a, b); }
Value operator>(Value a, Value b) { return b < a; }
Value operator>=(Value a, Value b) { return b <= a; }

Value operator&(Value a, Value b) { return bitwise(Op::And, a, b); }
Value operator|(Value a, Value b) { return bitwise(Op::Or, a, b); }
Value operator^(Value a, Value b) { return bitwise(Op::Xor, a, b); }
Value operator<<(Value x, Value count) { return shift(Op::Shl, x, count); }
Value operator>>(Value x, Value count) { return shift(Op::Shr, x, count); }
Value operator!(Value x) { return ~cast(x, DType::Bool); }

Value operator~(Value x) {
  refuse_floats("a bit operation", x, x);
  return result(x, primitive(Op::Not, x, x.node()));
}

Value where(Value condition, Value a, Value b) {
  if (condition.dtype() != DType::Bool) refuse_dtype(condition, "a condition must be bool");
  Promoted type = common_type(a, b);
  if (type.strength == Value::Strength::Number) {
    type = common_type(condition, type);
  } else if (condition.strength() >= Value::Strength::Total) {
    type.strength = std::max(type.strength, condition.strength());
  }
  if (type.dtype == DType::Bool) return (condition & a) | (~condition & b);

  Graph& graph = current_graph();
  const Id yes = operand(a, type);
  const Id no = operand(b, type);
  // Two stored values are chosen as bits, which keeps them exactly and converts only one.
  const auto stored = [&](Id x) { return to_word(graph, narrowest(graph, x)); };
  const auto is_stored = [&](Id x) { return graph[narrowest(graph, x)].type == type.dtype; };
  if (is_narrow(type.dtype) && is_stored(yes) && is_stored(no)) {
    const Id first = stored(yes);
    const Id bits = graph.add(Op::Select, DType::UInt32, condition.node(), first, stored(no));
    return type.holding(from_memory(graph, from_word(graph, bits, type.dtype), type.dtype));
  }
  return type.holding(primitive(Op::Select, type, condition.node(), yes, no));
}

Value min(Value a, Value b) { return extreme(Op::Min, Function::minimum, a, b); }
Value max(Value a, Value b) { return extreme(Op::Max, Function::maximum, a, b); }

Value abs(Value x) {
  if (is_float(x.dtype())) return unary(Op::Abs, x);
  return is_signed(x.dtype()) ? max(x, -x) : Promoted(x).holding(x.node());
}

Value sign(Value x) {
  if (!is_float(x.dtype()) && !is_signed(x.dtype())) return min(x, true);
  return where(x > 0, 1, where(x < 0, -1, abs(x)));
}

Value copysign(Value x, Value other) {
  const Promoted type = float_type(common_type(x, other));
  const Value size = abs(type.holding(operand(x, type)));
  return type.holding(where(has_minus(other), -size, size).node());
}

Value isnan(Value x) { return x != x; }

Value isinf(Value x) {
  return is_float(x.dtype()) ? abs(x) == std::numeric_limits<double>::infinity() : x != x;
}

Value isfinite(Value x) {
  return is_float(x.dtype()) ? abs(x) < std::numeric_limits<double>::infinity() : x == x;
}

Value nan_to_num(Value x, Value nan, Value posinf, Value neginf) {
  const Promoted type = x;
  nan.node();  // refuses None
  if (!is_float(type.dtype)) return type.holding(x.node());
  const auto as_x = [&](Value given) { return type.holding(operand(given, type)); };
  const Value largest = largest_value(type.dtype);
  // Beyond the largest value, what a kernel holds in float32 would be stored as infinite.
  Value y = where(x > largest, as_x(posinf.present() ? posinf : largest), x);
  y = where(x < -largest, as_x(neginf.present() ? neginf : -largest), y);
  return where(isnan(x), as_x(nan), y);
}

Value round(Value x) { return to_integral(x, Rounding::NearestEven); }
Value floor(Value x) { return to_integral(x, Rounding::Down); }
Value ceil(Value x) { return to_integral(x, Rounding::Up); }
Value trunc(Value x) { return to_integral(x, Rounding::TowardZero); }

Value fma(Value a, Value b, Value c) {
  const Promoted type = common_type(common_type(a, b), c);
  if (!is_float(type.dtype)) return promote(a, c) * b + c;
  const std::array in{operand(a, type), operand(b, type), operand(c, type)};
  return type.holding(primitive(Op::Fma, type, in[0], in[1], in[2]));
}

Value lerp(Value start, Value end, Value weight) {
  const Value near_start = abs(weight) < 0.5;
  const Value step = promote(end, weight) - start;
  return where(near_start, start, end) + where(near_start, weight, weight - 1) * step;
}

Value sqrt(Value x) { return unary(Op::Sqrt, x); }
Value rsqrt(Value x) { return 1.0 / sqrt(x); }
Value exp(Value x) { return call(Function::exp, x); }
Value exp2(Value x) { return call(Function::exp2, x); }
Value expm1(Value x) { return call(Function::expm1, x); }
Value log(Value x) { return call(Function::log, x); }
Value log2(Value x) { return call(Function::log2, x); }
Value log1p(Value x) { return call(Function::log1p, x); }
Value sin(Value x) { return call(Function::sin, x); }
Value cos(Value x) { return call(Function::cos, x); }
Value erf(Value x) { return call(Function::erf, x); }

Value pow(Value x, Value exponent) {
  for (const Value& given : {x, exponent}) given.node();  // refuses None
  const Promoted type = common_type(x, exponent);
  return is_float(type.dtype) ? call(Function::pow, x, exponent) : integer_power(x, exponent, type);
}

Value call(Function function, Value a, Value b, Value c) {
  Promoted type = a;
  for (const Value& x : {b, c}) type = x.present() ? common_type(type, x) : type;
  type = float_type(type);
  const auto optional = [&](Value x) { return x.present() ? operand(x, type) : kNone; };
  return type.holding(current_graph().add({Op::Call,
                                           compute_type(type.dtype),
                                           {operand(a, type), optional(b), optional(c)},
                                           static_cast<uint64_t>(function)}));
}

}  // namespace lanewise
