// The element-wise operations and the layers, each described once. The C++ functions, the Python
// functions with their signatures and stubs, `lanewise emit`, `lanewise bench` and `lanewise
// verify` all read this.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "lanewise/functions.h"
#include "lanewise/quantized.h"
#include "plan/fit.h"

namespace lanewise::ops {

/// A value as a user would write it. The first kind is None.
using Literal = std::variant<std::monostate, bool, int, double, std::string_view>;
inline constexpr std::monostate kNoValue;

struct Parameter {
  enum class Kind : uint8_t {
    // What the kernel takes.
    Tensor,          // a tensor or a list of them
    TensorOrNumber,  // the same, or a number
    Scalar,          // a number or a one-element tensor, or a list with one for each tensor
    Seed,            // a scalar that is taken only if the rounding is stochastic
    // Choices. Each combination of them has a kernel of its own.
    DType,
    Rounding,  // or kDefaultRounding
    Flag,
    Word,  // one of `words`
  };

  std::string_view name;
  Kind kind;
  /// What it is if the caller leaves it out. Without this it is required.
  std::optional<Literal> fallback{};
  /// What `lanewise emit` passes. For a tensor, a string is its dtype.
  std::optional<Literal> sample{};
  std::vector<std::string_view> words{};
  Fit fit = Fit::Any;
  /// Whether a zero reaches the formula as a constant, so that its term costs nothing.
  bool drops_zero = false;

  bool is_choice() const { return kind >= Kind::DType; }
  /// The choice that a word stands for. Any other is an error in the name of `operation`.
  int choice_of(std::string_view word, std::string_view operation) const;
};

/// The values of an operation's choices, in order: an enumerator, 0 or 1, or a word's place.
using Choices = std::array<int, 3>;
inline constexpr int kDefaultRounding = kRoundingCount;

/// The most tensors and scalars that an operation takes, and the most results that it gives.
inline constexpr size_t kMostOperands = 8;
inline constexpr size_t kMostResults = 2;
/// In place of a count of results that depends on the arguments.
inline constexpr size_t kSomeResults = 0;

/// An operation on a kernel's values: its tensors, and then its scalars.
using Formula = std::function<std::vector<Value>(std::span<const Value>, const Choices&)>;

/// What an operation does with quantized tensors.
enum class Codes : uint8_t {
  Refused,
  Read,  // dequantizes them on load
  Kept,  // the same, and codes in its first parameter give codes as a result
};

/// The results of a bounded function, over which its new codes are spread.
struct Range {
  int low;
  int high;
};

struct Operation {
  std::string_view name;
  std::string_view doc;
  /// In the order of a call.
  std::vector<Parameter> parameters;
  Formula formula;
  size_t results = 1;
  /// Whether there is also `name_`, which writes the result to the first parameter.
  bool has_twin = false;
  bool is_differentiable = true;
  Codes codes = Codes::Refused;
  /// Without it, new codes have the input's scale and zero point.
  std::optional<Range> range{};
  /// Whether `lanewise bench` times it.
  bool is_timed = false;
  /// In Python, the parameters after these go by keyword.
  size_t positional = kMaxParameters;
  /// For a private step of a function that is made of several: that function.
  std::string_view part_of{};

  /// What its errors open with.
  std::string_view public_name() const { return part_of.empty() ? name : part_of; }

  /// How new codes are quantized, if the range decides that.
  std::optional<Quantization> fixed_quantization(DType dtype) const;
};

/// An operation with its choices made.
class Variant {
 public:
  Variant(const Operation& operation, const Choices& choices);

  /// For each of the kernel's parameters, its place among the operation's.
  std::span<const size_t> places() const { return places_; }
  const Kernel& kernel() const { return kernel_; }
  /// It assigns the result to its first parameter.
  const Kernel& twin() const;

  /// Within another kernel, where the first operand may be a number too.
  std::vector<Value> trace(std::span<const Value> operands) const {
    return operation_.formula(operands, choices_);
  }

  /// For an operation with one result.
  OperandResults run(std::span<const Operand> operands, const OperandOptions& options) const;
  void run_in_place(std::span<const Operand> operands, const Options& options) const;

 private:
  Definition definition() const;

  const Operation& operation_;
  Choices choices_;
  std::vector<size_t> places_;
  Kernel kernel_;
  std::optional<Kernel> twin_;
};

/// An operation in the registry. It lives as long as the process.
class Entry : public Operation {
 public:
  explicit Entry(Operation operation);

  /// Made when first asked for. Each choice must be in its range.
  const Variant& with(const Choices& choices = {}) const;

 private:
  struct Slot {
    std::once_flag once;
    std::unique_ptr<Variant> variant;
  };

  /// How many values each choice has.
  Choices counts_{1, 1, 1};
  mutable std::vector<Slot> slots_;
};

std::span<const Entry> all();
const Entry& find(std::string_view name);

/// Makes a large seed signed, so that all seeds share one kernel.
Argument as_seed(const Argument& seed);

/// See Parameter::drops_zero.
Scalar without_zero(const Scalar& scalar);

// For the files that describe operations.

std::vector<Operation> activations();
std::vector<Operation> arithmetic();
std::vector<Operation> casts();
std::vector<Operation> layers();
std::vector<Operation> losses();

/// The formula of a function of `Arity` values that has no choices.
template <size_t Arity, class Function>
Formula formula(Function function) {
  return [body = spread<Arity>(function)](std::span<const Value> values, const Choices&) {
    return body(values);
  };
}

/// Defines the form on tensors of an operation that takes only `x`.
#define LANEWISE_ON_X(name)                                    \
  Results name(Tensors x, const Options& options) {            \
    static const Kernel& run = detail::built_in_kernel(#name); \
    return run({x}, options);                                  \
  }

}  // namespace lanewise::ops
