// Casts and views of bits, for tensors and for a kernel's values.
#include "lanewise/cast.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "autodiff/slopes.h"
#include "caller.h"
#include "module.h"
#include "naming.h"
#include "tracing.h"

namespace lanewise {
namespace {

using namespace nb::literals;

bool traces(std::string_view operation, std::initializer_list<nb::handle> inputs, nb::handle out) {
  if (!is_traced(inputs)) return false;
  refuse_out(operation, out);
  return true;
}

nb::object cast_any(nb::handle x, nb::handle dtype, std::optional<std::string_view> rounding,
                    bool saturate, nb::handle seed, nb::handle out) {
  const DType to = naming([&] { return to_dtype(dtype); }, "cast: ");
  std::optional<Rounding> mode;
  if (rounding) mode = naming([&] { return parse_rounding(*rounding); }, "cast: ");
  if (traces("cast", {x}, out)) {
    const Value noise = mode == Rounding::Stochastic ? random_bits(to_value(seed)) : Value();
    return nb::cast(cast(to_value(x), to, mode, saturate, noise));
  }
  Caller caller;
  return caller.finish(cast(caller.tensors(x), to, mode, saturate,
                            caller.argument(seed, "cast", "seed"), caller.options(out)));
}

nb::object bitcast_any(nb::handle x, nb::handle dtype, nb::handle out) {
  const DType to = naming([&] { return to_dtype(dtype); }, "bitcast: ");
  if (traces("bitcast", {x}, out)) {
    const Value value = to_value(x);
    return nb::cast(as_bits_of(value, bitcast(value, to)));
  }
  Caller caller;
  return caller.finish(bitcast(caller.tensors(x), to, caller.options(out)));
}

nb::object join_any(nb::handle high, nb::handle low, nb::handle out) {
  if (traces("join_words", {high, low}, out)) {
    return nb::cast(join_words(to_value(high), to_value(low)));
  }
  Caller caller;
  return caller.finish(join_words(caller.argument(high, "join_words", "high"),
                                  caller.argument(low, "join_words", "low"), caller.options(out)));
}

nb::object split_any(nb::handle x, nb::handle out) {
  if (traces("split_words", {x}, out)) {
    const Value value = to_value(x);
    const auto [high, low] = split_words(value);
    return nb::make_tuple(as_bits_of(value, high), as_bits_of(value, low));
  }
  Caller caller;
  if (out.is_none()) return caller.finish(split_words(caller.tensors(x), {}, {}, caller.options()));
  if (!nb::isinstance<nb::tuple>(out) || nb::len(out) != 2 || nb::object(out[0]).is_none() ||
      nb::object(out[1]).is_none()) {
    throw TypeError("split_words: out must be a tuple (high, low)");
  }
  split_words(caller.tensors(x), caller.written(nb::object(out[0])),
              caller.written(nb::object(out[1])), caller.options());
  caller.finish();
  return nb::borrow(out);
}

}  // namespace

void bind_cast(nb::module_& module) {
  module.def("cast", cast_any, "x"_a, "dtype"_a, "rounding"_a = nb::none(), "saturate"_a = false,
             "seed"_a = 0, nb::kw_only(), "out"_a = nb::none(),
             "Converts with one rounding: 'nearest_even', 'toward_zero', 'up', 'down' or "
             "'stochastic'. The default is toward zero for integers and nearest-even otherwise.");
  module.def("bitcast", bitcast_any, "x"_a, "dtype"_a, nb::kw_only(), "out"_a = nb::none(),
             "A copy of the bits, as another type of the same size.");
  module.def("join_words", join_any, "high"_a, "low"_a, nb::kw_only(), "out"_a = nb::none(),
             "The float64 with these 32-bit halves.");
  module.def("split_words", split_any, "x"_a, nb::kw_only(), "out"_a = nb::none(),
             "The high and the low half of a float64, as uint32.");
}

}  // namespace lanewise
