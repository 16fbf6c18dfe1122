// lanewise.Value, and the functions that a kernel's body calls.
#include <nanobind/stl/string_view.h>

#include <cmath>

#include "core/text.h"
#include "dtype.h"
#include "module.h"
#include "tracing.h"

namespace lanewise {
namespace {

using namespace nb::literals;

using Unary = Value (*)(Value);
using Binary = Value (*)(Value, Value);

Value whole_power(Value x, uint64_t exponent) {
  if (exponent == 1) return x;
  const Value half = whole_power(x, exponent / 2);
  return exponent % 2 == 0 ? half * half : half * half * x;
}

/// A constant integer makes a product, and 0.5 or -0.5 a root.
Value power(Value x, nb::handle exponent) {
  constexpr double kLargest = 0x1p53;
  const std::optional<Scalar> scalar = to_scalar(exponent);
  if (!scalar || exponent.is_none()) return pow(x, to_value(exponent));
  const auto n = static_cast<double>(nb::float_(exponent));
  if (n == 0.5) return sqrt(x);
  if (n == -0.5) return rsqrt(x);
  if (n != std::floor(n) || std::abs(n) >= kLargest) return pow(x, to_value(exponent));

  x = promote(x, is_float(scalar->dtype) ? Value(1.0) : Value(1));
  if (n == 0) return where(true, 1, x);
  if (n < 0 && !is_float(x.dtype())) refuse_dtype(x, "a negative power needs a float");
  const Value product = whole_power(x, static_cast<uint64_t>(std::abs(n)));
  return n < 0 ? 1.0 / product : product;
}

void bind_operators(nb::module_& module) {
  nb::class_<Value> type(module, "Value", "One element of a tensor, or a scalar, inside a kernel.");
  const auto unary = [&](const char* name, Unary function) { type.def(name, function); };
  const auto binary = [&](const std::string& name, Binary function) {
    type.def(
        text("__", name, "__").c_str(),
        [function](Value a, nb::handle b) { return function(a, to_value(b)); }, "other"_a.none());
  };
  const auto reflected = [&](const std::string& name, Binary function) {
    binary(name, function);
    type.def(
        text("__r", name, "__").c_str(),
        [function](Value b, nb::handle a) { return function(to_value(a), b); }, "other"_a.none());
  };
  reflected("add", operator+);
  reflected("sub", operator-);
  reflected("mul", operator*);
  reflected("truediv", operator/);
  reflected("floordiv", floor_divide);
  reflected("mod", remainder);
  reflected("and", operator&);
  reflected("or", operator|);
  reflected("xor", operator^);
  reflected("lshift", operator<<);
  reflected("rshift", operator>>);
  binary("eq", operator==);
  binary("ne", operator!=);
  binary("lt", operator<);
  binary("le", operator<=);
  binary("gt", operator>);
  binary("ge", operator>=);
  unary("__neg__", operator-);
  unary("__pos__", [](Value x) { return x; });
  unary("__invert__", operator~);
  unary("__abs__", abs);
  unary("__round__", round);
  unary("__floor__", floor);
  unary("__ceil__", ceil);
  unary("__trunc__", trunc);
  type.def("__pow__", power, "exponent"_a.none());
  type.def(
      "__rpow__", [](Value exponent, nb::handle x) { return pow(to_value(x), exponent); },
      "x"_a.none());

  type.def("__bool__", [](Value x) { return static_cast<bool>(x); });
  for (const char* name : {"__float__", "__index__"}) {
    type.def(name, [](Value) -> Value {
      throw TypeError(
          "a traced value is not a Python number, since the body runs once for all elements and "
          "calls; use lanewise's functions, such as sqrt and cast");
    });
  }
  type.def_prop_ro("dtype", [](Value x) { return dtype_object(x.dtype()); });
  type.def("__repr__", [](Value x) { return nb::str(text("Value(", x.dtype(), ")").c_str()); });
  // NumPy's scalars then leave the operation to the reflected methods.
  type.attr("__array_ufunc__") = nb::none();
}

/// A function that has a meaning only inside a kernel.
template <class Returned, class... Parameters, class... Extras>
void body_only(nb::module_& module, const char* name,
               const std::function<Returned(Parameters...)>& function, const Extras&... extras) {
  const auto call = [=](Parameters... arguments) {
    refuse_outside_body(name);
    return function(arguments...);
  };
  module.def(name, call, extras...);
}

void bind_body_only(nb::module_& module) {
  const auto def = [&](const char* name, auto function, const auto&... extras) {
    body_only(module, name, std::function(function), extras...);
  };
  def(
      "assign",
      [](nb::handle parameter, nb::handle value) { assign(to_value(parameter), to_value(value)); },
      "parameter"_a.none(), "value"_a.none(), "In a kernel: writes to a parameter in place.");
  def(
      "raise_if",
      [](nb::handle condition, nb::handle flag) { raise_if(to_value(condition), to_value(flag)); },
      "condition"_a.none(), "flag"_a.none(),
      "In a kernel: sets a one-element flag to 1 if the condition holds anywhere.");
  def(
      "skip_if", [](nb::handle condition) { skip_if(to_value(condition)); }, "condition"_a.none(),
      "In a kernel: if the scalar is not zero, nothing that follows is written.");
  def(
      "require",
      [](nb::handle condition, nb::handle subject, std::string_view need) {
        require(to_value(condition), to_value(subject), need);
      },
      "condition"_a.none(), "subject"_a.none(), "need"_a,
      "In a kernel: refuses a call unless a condition on numbers holds: 'lr is -1, but <need>'.");
  def(
      "detach", [](nb::handle x) { return detach(to_value(x)); }, "x"_a.none(),
      "In a kernel: x, but no gradient passes through it.");
  def(
      "uniform", [](nb::handle seed) { return uniform(to_value(seed)); }, "seed"_a.none(),
      "In a kernel: a float in [0, 1), from a seed and the element's logical index.");
  def("element_index", element_index,
      "In a kernel: the element's index in the output's memory order, as uint64.");
  def("tensor_index", tensor_index, "In a kernel: the tensor's place in its list, as uint32.");
  def(
      "random_bits", [](nb::handle seed) { return random_bits(to_value(seed)); }, "seed"_a.none(),
      "In a kernel: uint32 noise from a seed, the tensor's index and the element's index.");
}

}  // namespace

void bind_value(nb::module_& module) {
  bind_operators(module);
  bind_body_only(module);
}

}  // namespace lanewise
