// The lists of one optimizer step: the parameters, the gradients, and each state. A parameter
// without a gradient leaves a gap, so that the others keep their places.
#pragma once

#include <vector>

#include "caller.h"

namespace lanewise {

class StepTensors {
 public:
  virtual ~StepTensors() = default;

  virtual std::vector<Argument> lend(Caller& caller, Device device) = 0;
  /// Tells autograd that the parameters with gradients have changed.
  virtual void raise_versions() const = 0;

  const std::vector<size_t>& group_sizes() const { return group_sizes_; }

 protected:
  std::vector<size_t> group_sizes_;
};

/// Lists that Python has made, of any tensors.
class Lists : public StepTensors {
 public:
  Lists(std::vector<std::vector<nb::object>> lists, std::vector<size_t> group_sizes);

  std::vector<Argument> lend(Caller& caller, Device device) override;
  void raise_versions() const override;

 private:
  std::vector<std::vector<nb::object>> lists_;
};

/// Finds the lists in an optimizer's own groups and state, since on a steady step the host decides
/// the time. Anything but plain tensors with all their state is a TypeError.
class Walk : public StepTensors {
 public:
  /// A group is its parameters and its state's keys, with None for state that it does not use.
  /// `stand_ins` has for each of the rule's lists the place of one that a parameter may have
  /// instead, or else its own.
  Walk(nb::list groups, nb::dict state, std::vector<size_t> stand_ins)
      : groups_(std::move(groups)), state_(std::move(state)), stand_ins_(std::move(stand_ins)) {}

  std::vector<Argument> lend(Caller& caller, Device device) override;
  void raise_versions() const override;

 private:
  using Impl = TorchReader::Impl;
  using Keys = std::span<PyObject* const>;

  struct Row {
    PyObject* state;
    Keys names;
  };

  struct StateToFind {
    Walk* walk;
    const std::vector<const Impl*>* impls;
  };

  static View fetch_state(const void* list, size_t index);
  void list_rows();
  void find_gradients(size_t first, size_t end);
  void find_state(size_t first, size_t end);
  void hold_objects();

  nb::list groups_;
  nb::dict state_;
  std::vector<size_t> stand_ins_;
  std::vector<PyObject*> params_;
  std::vector<Row> rows_;
  /// For each state; empty if no group uses it.
  std::vector<std::vector<PyObject*>> states_;
  std::vector<std::vector<const Impl*>> lists_;
  bool has_state_ = false;
  std::vector<StateToFind> to_find_;
  std::vector<nb::object> held_;
};

}  // namespace lanewise
