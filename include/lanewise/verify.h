// The verifier: an oracle that shares no code with the kernels, sweeps that hold any kernel to it,
// and digests that let a device check itself.
//
//   Cast cast{DType::Float32, DType::Float16, Rounding::Up};
//   Report report = run(cast_sweep(cast, [](const Batch& batch) { /* call your kernel */ }));
//   std::cout << to_table({&report, 1});
//
// Bad arguments throw std::invalid_argument.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lanewise/dtype.h"

namespace lanewise::verify {

// Elements ---------------------------------------------------------------------------------------

/// An element's bits, zero-extended.
using Bits = uint64_t;

/// 64-bit elements are judged with spare precision only where this is wider than double.
using Real = long double;
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

struct Element {
  DType type{};
  Bits bits = 0;
};

Real value_of(Element element);

/// Rounds as a cast does. The rounding cannot be stochastic.
Element element_of(Real value, DType type, Rounding rounding = Rounding::NearestEven);

/// The bits, with every NaN replaced by one: all bits but the sign, or 0x80 in the fnuz formats.
/// Here and in the verifier's arrays, a float4_e2m1fn has a byte to itself.
Bits canonical_bits(Element element);

// The oracle -------------------------------------------------------------------------------------

struct Cast {
  DType from{};
  DType to{};
  Rounding rounding = Rounding::NearestEven;
  bool saturate = false;

  bool operator==(const Cast&) const = default;
};

/// For example "cast/float32/float16/up" or "cast/float32/float16/up/saturate".
std::string name(const Cast& cast);

enum class Function : uint8_t {
  Clamp,      // a = min, b = max; an infinity stands for no bound
  Hardtanh,   // a = min_val, b = max_val
  Threshold,  // a = threshold, b = value
  Relu,
  Relu6,
  LeakyRelu,   // a = negative_slope
  Hardshrink,  // a = lambd
  Abs,
  Hardswish,
  Hardsigmoid,
  Gelu,
  GeluTanh,
  Silu,
  Sigmoid,
  Tanh,
  Exp,
  Expm1,
  Log,
  Erf,
  Exp2,
  Log2,
  Log1p,
  Sin,
  Cos,
  Softplus,  // a = beta, b = threshold
  Elu,       // a = alpha
  Mish,
  Logsigmoid,
  Trunc,
  Isinf,     // gives 0 or 1 in the input's type
  NanToNum,  // a = nan, b = posinf; -inf gives the type's lowest value
  Copysign,  // a = the second operand, which a sweep varies
  Pow,       // the same
  Sqrt,
};
inline constexpr int kFunctionCount = 34;

std::string_view name(Function function);

/// A function and its scalar arguments.
struct Call {
  Function function{};
  Real a = 0;
  Real b = 0;
};

struct Quantization {
  DType type = DType::Int8;
  float scale = 1;
  int zero_point = 0;
};

/// The right answer, and the value it had before it was rounded.
struct Expected {
  Element rounded;
  Real exact = 0;
};

/// Two ways for a reference to state its answer.
Expected exactly(Element element);
Expected nearest(Real exact, DType type);

/// Casts use integer arithmetic alone. The rest needs the default floating-point mode, which `run`
/// sets while it checks.
namespace oracle {

uint32_t noise(uint64_t seed, uint32_t tensor_index, uint64_t element_index);

/// Stochastic rounding goes away from zero if floor(fraction * 2^32) + noise >= 2^32.
Bits cast(const Cast& cast, Bits input, uint32_t noise = 0);

/// Casts a dense array. Element i gets `noise(seed, tensor_index, i)`.
void cast_array(const Cast& cast, const void* inputs, void* results, size_t count,
                uint64_t seed = 0, uint32_t tensor_index = 0);

struct Words {
  uint32_t high;
  uint32_t low;
};

Element bitcast(Element input, DType to);
Bits join_words(Words words);
Words split_words(Bits float64);

/// The result has the input's type. Integers are accepted where the function only selects.
Expected evaluate(const Call& call, Element input);

Bits quantize(float value, const Quantization& quantization);
float dequantize(Bits code, const Quantization& quantization);
Bits evaluate_quantized(const Call& call, Bits code, const Quantization& in,
                        const Quantization& out);

}  // namespace oracle

// Validators -------------------------------------------------------------------------------------

/// One input of a sweep.
struct Sample {
  Element x;
  Element y;            ///< The second operand, if there is one.
  size_t position = 0;  ///< The index within its batch.
};

enum class Metric : uint8_t { EqualBits, Ulp, Absolute, Relative };
inline constexpr int kMetricCount = 4;

struct Verdict {
  bool passed = false;
  Metric metric = Metric::EqualBits;
  double error = 0;
};

using Validator = std::function<Verdict(const Sample&, Element result, const Expected&)>;

/// Any NaN equals any other; the two zeros differ.
Validator equal_bits();

/// Errors are measured from the exact value. A NaN or an infinity passes only where it is expected.
/// A relative error is taken of no less than the smallest normal number.
Validator within_ulp(double bound);
Validator within_absolute(double bound);
Validator within_relative(double bound);

/// What lanewise promises for this function and result type.
Validator documented_bound(Function function, DType type);

// Sweeps -----------------------------------------------------------------------------------------

/// The values of one operand, bounds included. NaNs belong only to a range without bounds.
struct Range {
  DType type{};
  Real low = -kInfinity;
  Real high = kInfinity;

  bool operator==(const Range&) const = default;
};

/// Dense host arrays of `count` elements.
struct Batch {
  const void* x = nullptr;
  const void* y = nullptr;  ///< Null with one operand.
  void* results = nullptr;
  size_t count = 0;
};

/// Fills `batch.results` before it returns. It is called on the thread that called `run`.
using Launch = std::function<void(const Batch&)>;

/// References and validators are called from several threads at once.
using Reference = std::function<Expected(const Sample&)>;

/// The first that applies. NaN is an operand's; the next two are an operand's or the exact
/// result's.
enum class InputClass : uint8_t { NaN, OutOfRange, Subnormal, Ordinary };
inline constexpr int kInputClassCount = 4;

/// A run of inputs by class, and the places in it that have the largest errors.
struct Screening {
  std::array<uint64_t, kInputClassCount> counts{};
  std::vector<size_t> deciding;
};

/// A shortcut through a run of an exhaustive sweep: if the deciding results pass, all do.
/// Otherwise, or if it gives nothing, every result is validated.
using Screen = std::function<std::optional<Screening>(const Batch& run)>;

/// For a float32 `function_sweep` of one operand that keeps its reference and its validator.
Screen float32_screen(const Call& call);

struct Sweep {
  std::string name;
  std::vector<Range> operands;  ///< One or two.
  DType result{};
  Launch launch;
  Reference reference;
  Validator validator = equal_bits();
  Screen screen = {};
};

/// The element index behind a stochastic cast's noise. The seed and the tensor index are 0.
enum class NoiseIndex : uint8_t { InputBits, PositionInBatch };

/// Sweeps with the oracle and the documented bounds. Their fields may be changed afterwards.
Sweep cast_sweep(const Cast& cast, Launch launch, NoiseIndex index = NoiseIndex::InputBits);
Sweep bitcast_sweep(DType from, DType to, Launch launch);
Sweep join_words_sweep(Launch launch);  ///< x is the high word and y the low one, both uint32.
Sweep split_words_sweep(uint32_t oracle::Words::*word, Launch launch);
Sweep function_sweep(const Call& call, DType type, Launch launch);
Sweep quantize_sweep(const Quantization& quantization, Launch launch);
Sweep dequantize_sweep(const Quantization& quantization, Launch launch);

/// Accepts each code that a float32 result within the function's bound would give.
Sweep quantized_function_sweep(const Call& call, const Quantization& in, const Quantization& out,
                               Launch launch);

/// Called on the thread that started the work.
using Progress = std::function<void(uint64_t done, uint64_t total)>;

struct Options {
  /// Thins a sweep evenly. Special values, exponents and ties are then checked in addition.
  double fraction = 1;
  /// Random inputs of a sampled sweep, before thinning.
  uint64_t samples = 1 << 22;
  uint64_t seed = 0;
  /// Bytes for a batch's operands and results.
  size_t memory_limit = 64 << 20;
  /// 0 is one for each core.
  int threads = 0;
  size_t failures_kept = 8;
  Progress progress = {};
  /// A part of the inputs, in the sweep's order.
  uint64_t first = 0;
  uint64_t count = std::numeric_limits<uint64_t>::max();
};

// Reports ----------------------------------------------------------------------------------------

enum class Coverage : uint8_t { Exhaustive, Thinned, Sampled };

struct Observation {
  std::vector<Element> operands;
  Element result;
  Element expected;
  Verdict verdict;
};

struct Tally {
  uint64_t checked = 0;
  uint64_t mismatches = 0;
};

struct DigestPair {
  uint64_t result = 0;
  uint64_t expected = 0;
  uint64_t inputs = uint64_t{1} << 32;
};

struct Report {
  std::string name;
  std::string implementation;  ///< For the caller to fill in, such as "hardware" or "portable".
  Coverage coverage = Coverage::Exhaustive;
  std::array<Tally, kInputClassCount> by_class{};
  std::array<std::optional<Observation>, kMetricCount> worst{};  ///< By metric; errors above zero.
  std::vector<Observation> failures;  ///< The first in the sweep's order.
  std::optional<DigestPair> digest;   ///< Stands in for the tallies after `check_digest`.
  double seconds = 0;

  uint64_t checked() const;
  uint64_t mismatches() const;  ///< A wrong digest counts as one.
  bool passed() const;
};

/// Checks every input of one operand of up to 32 bits. Anything larger is sampled: special values,
/// every exponent, ties and their neighbours, small integers, and seeded random values.
Report run(const Sweep& sweep, const Options& options = {});

/// Sweeps of the same operands, on the same inputs. One launch, in place of theirs, gets a batch
/// for each.
using JointLaunch = std::function<void(std::span<const Batch>)>;
std::vector<Report> run_together(std::span<const Sweep> sweeps, const JointLaunch& launch,
                                 const Options& options = {});

std::string to_table(std::span<const Report> reports);
std::string to_json(std::span<const Report> reports);

// Digests ----------------------------------------------------------------------------------------

/// A cast's digest is the wrapping sum of this over all 2^32 inputs, with the result as
/// `canonical_bits` gives it. Stochastic casts use `oracle::noise(0, 0, input)`.
///
/// The weight is odd, so one wrong result always changes the sum, and pseudo-random, so errors with
/// a pattern do not cancel.
constexpr uint32_t digest_weight(uint32_t input) {
  uint32_t h = (input ^ (input >> 16)) * 0x85EBCA6Bu;
  return ((h ^ (h >> 13)) * 0xC2B2AE35u) | 1;
}
constexpr uint64_t digest_term(uint32_t input, Bits result) {
  // Without the fold, an even number of wrong float64 signs would cancel.
  return digest_weight(input) * (result ^ (result >> 32));
}

/// Every cast with a 32-bit source, less those whose mode or saturation cannot matter.
std::vector<Cast> digest_cases();

/// The table's entry for any cast with a 32-bit source, if it has been generated.
std::optional<uint64_t> stored_digest(const Cast& cast);

/// Compares a device's digest with the stored one. After a mismatch, a sweep finds the inputs.
Report check_digest(const Cast& cast, uint64_t digest);

struct DigestOptions {
  /// A part of the inputs gives a partial sum.
  uint64_t first = 0;
  uint64_t count = uint64_t{1} << 32;
  int threads = 0;
  Progress progress = {};
};

/// The oracle's digests. Casts computed together share most of the work.
std::vector<uint64_t> compute_digests(std::span<const Cast> casts,
                                      const DigestOptions& options = {});

/// The new text of src/verify/digests.inc. Cases whose names contain the pattern, where * and ? are
/// wildcards, are computed; the others keep their stored digests.
std::string regenerate_digests(std::string_view pattern = "", int threads = 0,
                               const Progress& progress = {});

}  // namespace lanewise::verify
