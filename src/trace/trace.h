// What one run of a kernel's body records, and the helpers that Value's functions share.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/recycled.h"
#include "core/text.h"
#include "ir/graph.h"
#include "lanewise/error.h"
#include "lanewise/value.h"
#include "math/function_list.h"

namespace lanewise {

/// All that a kernel may know of an argument.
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
  /// Whether it is a list, with an entry for each item.
  bool per_item = false;
  uint64_t constant = 0;
  /// For a kernel with groups or gradients: bit d is set if the tensor is broadcast along axis d,
  /// counted from the last.
  uint32_t repeats = 0;
  /// For gradients: whether it has fewer dimensions than the item.
  bool lacks_axes = false;
  /// For a kernel with parts: the tensor's last size.
  int64_t width = kAnyWidth;

  auto operator<=>(const ArgumentType&) const = default;
};

/// All that a kernel may know of one item of a call. One schedule serves every item that has it.
struct Signature {
  /// By slot: the kernel's tensors, its scalars, skip_if, and then the places of `out`.
  Recycled<ArgumentType> types;
  DType accumulator = DType::Float32;
  /// The item's dimensions, but no more than the kernel's axes can tell apart.
  int rank = 0;
  /// For gradients: whether the call has lists.
  bool is_list = false;
  /// For a kernel with parts: that of the widest input. A value has it if it has none of its own.
  int64_t width = kAnyWidth;

  auto operator<=>(const Signature&) const = default;
};

/// A value on its way to a parameter or a result.
struct Effect {
  int slot;
  Id value;  // of the slot's memory type
  Id condition;
  bool is_flag = false;
};

/// A condition on numbers, which the host checks before each launch.
struct Requirement {
  Id condition;
  Id subject;
  int parameter;
  std::string need;
};

/// A reduction as a body asks for it, before the shapes say which elements it takes.
struct Request {
  enum class Kind : uint8_t { Sum, Mean, Largest };

  Kind kind;
  std::variant<Over, Group> over;
};

/// The parts of a split or a concat, before the shapes say where they lie.
struct Partition {
  /// A given width, or that of a node. With neither it has an equal share of what is left.
  struct Share {
    int64_t width = kAnyWidth;
    Id like = kNone;
  };

  std::vector<Share> shares;
  bool interleaved;
};

/// What a body leaves behind. A Trace fills it in, and a Recording keeps it.
struct Transcript {
  Graph graph;
  std::vector<Effect> effects;
  std::vector<Requirement> requirements;
  Id skip = kNone;

  /// By slot, the parameters that have one element for each block.
  std::map<int, Extents> blocks;
  /// The slots that have one element for each row. They broadcast, but must be one element wide.
  std::vector<int> by_row;
  std::vector<Request> requests;
  std::vector<Partition> partitions;
  /// The most dimensions that the body's axes can tell apart. Zero if it names none.
  int rank_needed = 0;
  /// Whether the body has blocks of more than one row.
  bool has_squares = false;
  /// Values whose bits the body asked for, each with those bits.
  std::vector<std::pair<Id, Id>> reinterpreted;
};

class Trace : public Transcript {
 public:
  /// Names a parameter or result for an error, with its place in the list.
  using Label = std::function<std::string(int slot)>;

  /// Becomes this thread's trace until it is destroyed.
  Trace(std::string kernel, const Signature& signature, Label label);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Trace& current();

  /// A parameter's node in memory. `block` is what one of its elements stands for.
  Id stored(int slot, Extents block = {});
  /// The same, as the body computes with it.
  Value argument(int slot, Extents block = {});
  /// Records that `value` is stored in a slot of type `dtype`.
  void store(int slot, Value value, DType dtype);
  /// Whether a slot is a parameter that is one element in memory.
  bool is_scalar(int slot) const {
    return std::cmp_less(slot, types.size()) && types[slot].form == ArgumentType::Form::Scalar;
  }
  /// Holds unless `skip_if` has been met.
  Id running();

  bool has_parts() const { return signature.width != kAnyWidth; }
  /// The width of a value that is a result, or is reduced.
  int64_t width_of(const Node& node) const {
    return node.width == kAnyWidth ? signature.width : node.width;
  }
  /// The width of the rows that a tensor's elements, or its blocks, make up.
  int64_t width_of(int slot) const;
  /// Its place in `windows`, to which it is added if it is new.
  uint64_t number_of(const Window& window);

  const std::string kernel;
  const Signature& signature;
  const std::span<const ArgumentType> types;
  const Label label;
  const uint32_t serial;
  /// The reductions over the whole list so far.
  uint64_t totals = 0;
  /// The first stands for none.
  std::vector<Window> windows{Window()};
  /// By slot, for the incoming gradients of blocks: the width of the rows that those were cut from.
  std::map<int, int64_t> widths_of_blocks;

 private:
  Trace* outer_;
};

template <class Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(text(Trace::current().kernel, ": ", parts...));
}

inline Graph& current_graph() { return Trace::current().graph; }

/// A node as a value of its compute type, which promotes as a tensor does.
Value value_of(Id node);

/// Gives `bits`, and notes that they are x's, so that a gradient cannot end in them unnoticed.
Value as_bits_of(Value x, Value bits);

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
