// What one run of a kernel's body records, and the helpers that Value's functions share.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"
#include "ir/graph.h"
#include "lanewise/error.h"
#include "lanewise/value.h"
#include "math/function_list.h"

namespace lanewise {

/// All that a body may know of an argument. One trace serves every call with the same types.
struct ArgumentType {
  enum class Form : uint8_t {
    Absent,
    Constant,
    Number,
    Scalar,   // one element in memory
    ZeroDim,  // a tensor that promotes like a scalar, since others beside it have dimensions
    Tensor
  };

  Form form = Form::Absent;
  DType dtype = DType::Bool;
  bool per_tensor = false;
  uint64_t constant = 0;

  auto operator<=>(const ArgumentType&) const = default;
};

/// A value on its way to a parameter or a result.
struct Effect {
  int slot;
  Id value;  // of the slot's memory type
  Id condition;
  bool is_flag = false;
};

struct Requirement {
  Id condition;
  Id subject;
  int parameter;
  std::string need;
};

/// A sum or a maximum as the body asked for it.
struct Reduced {
  Id elements;
  Id result;
  bool is_maximum;
  Over over;
};

/// Which operand of a clamp gets the gradient where x equals a bound.
enum class Tie : uint8_t { Both, X, Bound };
/// It lies in a call's imm above the function, so that a relu and a clamp of one value stay two.
inline constexpr int kTieShift = 8;

class Trace {
 public:
  /// Names a parameter or result for an error, with its place in the list.
  using Label = std::function<std::string(int slot)>;

  /// Becomes this thread's trace until it is destroyed.
  Trace(std::string kernel, std::span<const ArgumentType> types, DType accumulator, Label label);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Trace& current();

  Value argument(int slot);
  /// Records that `value` is stored in a slot of type `dtype`.
  void store(int slot, Value value, DType dtype);
  /// Holds unless `skip_if` has been met.
  Id running();

  const std::string kernel;
  const std::span<const ArgumentType> types;
  const DType accumulator;
  const Label label;
  const uint32_t serial;

  Graph graph;
  std::vector<Effect> effects;
  std::vector<Requirement> requirements;
  Id skip = kNone;

  // What a derivative needs, and the graph does not show.
  std::vector<Reduced> reductions;
  /// Values whose bits the body asked for, each with those bits.
  std::vector<std::pair<Id, Id>> reinterpreted;

 private:
  Trace* outer_;
};

template <class Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(text(Trace::current().kernel, ": ", parts...));
}

inline Graph& current_graph() { return Trace::current().graph; }

/// A dtype with the strength by which it promotes.
struct Promoted {
  DType dtype;
  Value::Strength strength;

  Promoted(DType dtype, Value::Strength strength) : dtype(dtype), strength(strength) {}
  Promoted(const Value& value) : dtype(value.dtype()), strength(value.strength()) {}

  Value holding(Id node) const { return {node, dtype, strength}; }
};

Promoted common_type(Promoted a, Promoted b);
/// The type itself if it is a float, and otherwise the float that it promotes to.
Promoted float_type(Promoted type);

/// `x` as a node of `type`'s compute type. A number that does not fit is refused.
Id operand(Value x, Promoted type);
/// Whether `x` is an integer of which some values do not fit the integer `type`.
bool is_narrowed(Value x, Promoted type);
/// Like `operand`, but any integer that does not fit becomes the nearest that does.
Id bound(Value x, Promoted type);

/// A named function of floats.
Value call(Function function, Value a, Value b = {}, Value c = {});

/// The node to round to `dtype`: where a 16- or 8-bit value comes straight from a function, the
/// function's brief form.
Id before_rounding(Value x, DType dtype);

}  // namespace lanewise
