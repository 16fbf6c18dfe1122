// Sweeps of the operations that the oracle knows.
#include <bit>
#include <cmath>

#include "core/enums.h"
#include "lanewise/verify.h"
#include "tools/verify/format.h"
#include "tools/verify/functions.h"

namespace lanewise::verify {
namespace {

std::string path(std::string_view operation, std::initializer_list<DType> types) {
  std::string text(operation);
  for (DType type : types) text.append("/").append(lanewise::name(type));
  return text;
}

Element float32(float value) { return {DType::Float32, std::bit_cast<uint32_t>(value)}; }

/// Even a NaN keeps its sign bit.
Real signed_value(Element element) {
  return std::copysign(value_of(element),
                       (element.bits & format_of(element.type).sign) != 0 ? -1 : 1);
}

/// The last float32 from the correctly rounded result toward `direction` that the bound accepts.
float furthest_accepted(const Validator& bound, Element x, const Expected& expected,
                        float direction) {
  // Only gelu's relative bound allows more than a few steps: up to 2^9.
  constexpr int kMostSteps = 1024;
  float value = value_of(expected.rounded);
  for (int step = 0; step < kMostSteps; ++step) {
    const float next = std::nextafter(value, direction);
    if (!bound({x, {}}, float32(next), expected).passed) break;
    value = next;
  }
  return value;
}

}  // namespace

Sweep cast_sweep(const Cast& cast, Launch launch, NoiseIndex index) {
  check_enum(index, 2, "cast_sweep: index");
  auto reference = [=](const Sample& sample) {
    const uint64_t element = index == NoiseIndex::InputBits ? sample.x.bits : sample.position;
    const uint32_t noise = cast.rounding == Rounding::Stochastic ? oracle::noise(0, 0, element) : 0;
    return Expected{{cast.to, oracle::cast(cast, sample.x.bits, noise)}, value_of(sample.x)};
  };
  return {name(cast), {{cast.from}}, cast.to, std::move(launch), reference};
}

Sweep bitcast_sweep(DType from, DType to, Launch launch) {
  auto reference = [=](const Sample& sample) { return exactly(oracle::bitcast(sample.x, to)); };
  return {path("bitcast", {from, to}), {{from}}, to, std::move(launch), reference};
}

Sweep join_words_sweep(Launch launch) {
  auto reference = [](const Sample& sample) {
    const oracle::Words words{uint32_t(sample.x.bits), uint32_t(sample.y.bits)};
    return exactly({DType::Float64, oracle::join_words(words)});
  };
  const Range word{DType::UInt32};
  return {"join_words", {word, word}, DType::Float64, std::move(launch), reference};
}

Sweep split_words_sweep(uint32_t oracle::Words::*word, Launch launch) {
  auto reference = [=](const Sample& sample) {
    return exactly({DType::UInt32, oracle::split_words(sample.x.bits).*word});
  };
  const char* name = word == &oracle::Words::high ? "split_words/high" : "split_words/low";
  return {name, {{DType::Float64}}, DType::UInt32, std::move(launch), reference};
}

Sweep function_sweep(const Call& call, DType type, Launch launch) {
  const bool has_y = is_binary(call.function);
  auto reference = [=](const Sample& sample) {
    return oracle::evaluate(has_y ? Call{call.function, signed_value(sample.y)} : call, sample.x);
  };
  Sweep sweep{path(name(call.function), {type}), {{type}}, type, std::move(launch), reference};
  if (has_y) sweep.operands.push_back({type});
  sweep.validator = documented_bound(call.function, type);
  return sweep;
}

Sweep quantize_sweep(const Quantization& q, Launch launch) {
  auto reference = [=](const Sample& sample) {
    const Real x = value_of(sample.x);
    return Expected{{q.type, oracle::quantize(x, q)}, x / q.scale + q.zero_point};
  };
  return {path("quantize", {q.type}), {{DType::Float32}}, q.type, std::move(launch), reference};
}

Sweep dequantize_sweep(const Quantization& q, Launch launch) {
  auto reference = [=](const Sample& sample) {
    return exactly(float32(oracle::dequantize(sample.x.bits, q)));
  };
  return {path("dequantize", {q.type}), {{q.type}}, DType::Float32, std::move(launch), reference};
}

Sweep quantized_function_sweep(const Call& call, const Quantization& in, const Quantization& out,
                               Launch launch) {
  auto reference = [=](const Sample& sample) {
    return exactly({out.type, oracle::evaluate_quantized(call, sample.x.bits, in, out)});
  };
  const std::string operation = std::string("quantized/").append(name(call.function));
  Sweep sweep{path(operation, {in.type}), {{in.type}}, out.type, std::move(launch), reference};

  const Validator bound = documented_bound(call.function, DType::Float32);
  sweep.validator = [=](const Sample& sample, Element result, const Expected& expected) {
    const Element x = float32(oracle::dequantize(sample.x.bits, in));
    const Expected unquantized = oracle::evaluate(call, x);
    auto furthest_code = [&](float direction) {
      const float value = furthest_accepted(bound, x, unquantized, direction);
      return value_of({out.type, oracle::quantize(value, out)});
    };
    const Real code = value_of(result);
    return Verdict{furthest_code(-INFINITY) <= code && code <= furthest_code(INFINITY),
                   Metric::Absolute, static_cast<double>(std::abs(code - expected.exact))};
  };
  return sweep;
}

}  // namespace lanewise::verify
