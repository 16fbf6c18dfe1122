// All the state of a step: what its rule declares, and what a Precision adds. The C++ optimizers,
// PyTorch's and `lanewise emit` make their state from this one list.
#pragma once

#include <optional>
#include <vector>

#include "formats/coded.h"
#include "lanewise/step.h"

namespace lanewise {

/// One of the lists of tensors that a step takes after the gradients.
struct StateList : Rule::State {
  enum class Holds : uint8_t {
    Elements,  // of the rule, in the parameter's shape
    Factor,    // of the rule, with one value for each row or for each column
    Scalar,    // of the rule, 0-d
    Master,    // the companion of a parameter's storage
    Count,     // 0-d: the steps so far, for the noise of a rule that does not count them
    Codes,     // in place of Elements, with 8 bits
    Scales,    // one for each block of Codes
  };

  Holds holds;
  /// For a Master.
  const MasterStorage* storage = nullptr;
  /// For a Count: whether the rule has one of its own, which then serves.
  bool is_redundant = false;
  /// For Codes and Scales, and for the Elements that they stand in for.
  const CodedStorage* coding = nullptr;
  /// For Codes and Scales: the place of those Elements among the lists.
  size_t stands_for = 0;

  bool is_the_rules() const { return holds <= Holds::Scalar; }
  bool is_factor() const { return holds == Holds::Factor; }
  bool is_scalar() const { return holds == Holds::Scalar || holds == Holds::Count; }
  bool is_coded() const { return holds == Holds::Codes || holds == Holds::Scales; }
  bool starts_as_parameter() const { return storage != nullptr && storage->starts_as_copy; }
  /// Whether float16 could round it to zero, and the rule then divide by that.
  bool may_hold_squares() const;

  /// Whether a step of this precision takes the list at all.
  bool is_kept(const Precision& precision) const;
  /// Whether a parameter of so many dimensions has this list, rather than another in its place.
  bool suits_rank(size_t rank, const Precision& precision) const;
  Shape shape_for(const Shape& param) const;
  /// Of a new tensor for a parameter of dtype `param`. Nothing if that parameter has none.
  std::optional<DType> dtype_for(DType param, const Precision& precision) const;
};

/// Refuses a malformed rule.
void check_rule(const Rule& rule);

/// Refuses `state_bits` that the rule cannot have. `unused` names the state that is not made.
void check_state_bits(const Rule& rule, const Precision& precision,
                      std::span<const std::string> unused);

/// The rule's tensors, its scalars, and then a PrecisionState's.
std::vector<StateList> state_lists(const Rule& rule);

/// Takes a PrecisionState's lists off the end of arguments that follow `state_lists`.
PrecisionState take_precision_state(const Rule& rule, std::vector<Argument>& arguments);

/// The place among the rule's scalars of its step count, if it has one.
std::optional<size_t> own_step_count(const Rule& rule);

}  // namespace lanewise
