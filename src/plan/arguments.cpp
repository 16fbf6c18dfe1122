#include "plan/arguments.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "core/nibbles.h"
#include "core/shape.h"
#include "core/threads.h"

namespace lanewise {

using Spread = Slot::Spread;

namespace {

bool is_long(const Argument& argument) {
  constexpr size_t kWorthAThread = 2000;
  return argument.tensors().any_thread() && argument.size() >= kWorthAThread;
}

}  // namespace

bool Arguments::take_slot(int slot, const Argument& argument) {
  if (argument.size() > kMaxListLength) {
    fail<ValueError>(name(slot), " has ", argument.size(), " items, but the limit is ",
                     kMaxListLength);
  }
  Slot& into = given_[slot];
  try {
    return into.take(argument);
  } catch (const TypeError& error) {
    fail<TypeError>(entry_label(slot, into.size()), " ", error.what());
  } catch (const ValueError& error) {
    fail<ValueError>(entry_label(slot, into.size()), " ", error.what());
  }
}

// A skip_if that is one of the kernel's scalars becomes the number of that slot. The schedule then
// knows that the two are one, and reads it before anything is written to it.
bool Arguments::take_skip(const Tensors& skip_if) {
  const int skip = skip_slot(*kernel_);
  View view;
  try {
    if (skip_if && !skip_if.is_list()) view = skip_if[0];
  } catch (const std::invalid_argument&) {
    return take_slot(skip, skip_if);  // which names the fault
  }
  for (int slot = std::ssize(kernel_->tensors); view.data != nullptr && slot < skip; ++slot) {
    const Slot& scalar = given_[slot];
    if (scalar.spread() != Spread::One || scalar.word(0) != reinterpret_cast<uintptr_t>(view.data))
      continue;
    const View own = scalar[0].view;
    if (own.present() && own.dtype == view.dtype && own.device == view.device &&
        count_of(shape_of(view)) == 1) {
      return take_slot(skip, Scalar::constant(slot));
    }
  }
  return take_slot(skip, skip_if);
}

// Reading a long list is all cache misses, and each core can wait for only a few at once.
bool Arguments::take_long_lists(std::span<const Argument> arguments) {
  std::vector<int> slots;
  for (int slot = 0; std::cmp_less(slot, arguments.size()); ++slot) {
    if (is_long(arguments[slot])) slots.push_back(slot);
  }
  if (slots.empty()) return false;
  std::atomic<bool> changed = false;
  run_tasks(slots.size(), [&](size_t k) {
    if (take_slot(slots[k], arguments[slots[k]])) changed = true;
  });
  return changed;
}

bool Arguments::take(const Kernel::Cache& cache, const Call& call) {
  const Definition& kernel = cache.definition;
  kernel_ = &kernel;
  fits_ = cache.fits;
  inputs_ = cache.inputs();
  is_derived_ = cache.is_derived();
  first_result_ = first_result_slot(kernel);
  const int parameters = skip_slot(kernel);
  if (std::cmp_not_equal(call.arguments.size(), parameters)) {
    fail<TypeError>("takes ", parameters, " arguments, but got ", call.arguments.size());
  }
  const size_t slots = parameters + 1 + call.out.size();
  bool changed = slots != given_.size() || !std::ranges::equal(call.groups, set_sizes_);
  given_.resize(slots);
  is_omitted_result_.assign(slots, false);
  set_sizes_.assign(call.groups.begin(), call.groups.end());

  changed |= take_long_lists(call.arguments);
  int slot = 0;
  for (; slot < parameters; ++slot) {
    if (!is_long(call.arguments[slot])) changed |= take_slot(slot, call.arguments[slot]);
  }
  changed |= take_skip(call.skip_if);
  ++slot;
  for (const Tensors& out : call.out) {
    changed |= take_slot(slot, out);
    is_omitted_result_[slot++] = !out;
  }
  return changed;
}

void Arguments::describe(std::vector<int64_t>& into) const {
  into.push_back(std::ssize(set_sizes_));
  into.insert(into.end(), set_sizes_.begin(), set_sizes_.end());
  for (int slot = 0; slot < given(); ++slot) {
    into.push_back(is_new(slot) ? 1 : 0);
    given_[slot].append_description(into);
  }
}

Slot& Arguments::fresh(int slot) {
  fresh_.resize(std::max<size_t>(fresh_.size(), slot + 1));
  return fresh_[slot];
}

bool Arguments::is_scalar(int slot) const {
  return std::cmp_greater_equal(slot, kernel_->tensors.size()) && slot <= skip_slot(*kernel_);
}

std::string Arguments::name(int slot) const {
  const size_t tensors = kernel_->tensors.size();
  const int result = slot - first_result_;
  if (result >= 0) {
    return result == 0 && given() <= slot + 1 ? "out" : text("out[", result, "]");
  }
  if (slot == skip_slot(*kernel_)) return "skip_if";
  return is_scalar(slot) ? kernel_->scalars[slot - tensors] : kernel_->tensors[slot];
}

std::string Arguments::entry_label(int slot, size_t index) const {
  const Spread spread = slot < given() ? given_[slot].spread() : Spread::One;
  if (spread == Spread::Sets && !set_sizes_.empty()) {
    return text(name(slot), " of group ", index);
  }
  return spread == Spread::One ? name(slot) : text(name(slot), "[", index, "]");
}

size_t Arguments::index_of(int slot, size_t item) const {
  const Spread spread =
      slot < given() || std::cmp_less(slot, fresh_.size()) ? (*this)[slot].spread() : Spread::One;
  return spread == Spread::One ? 0 : spread == Spread::Items ? item : set_of(item);
}

void Arguments::check_lengths() {
  int first_list = -1;
  for (int slot = 0; slot < given(); ++slot) {
    if (given_[slot].spread() != Spread::Items) continue;
    if (first_list < 0) first_list = slot;
    if (given_[slot].size() != given_[first_list].size()) {
      fail<ValueError>(name(slot), " has ", given_[slot].size(), " tensors, but ", name(first_list),
                       " has ", given_[first_list].size());
    }
  }
  is_list_ = first_list >= 0;
  items_ = is_list_ ? given_[first_list].size() : 1;

  const bool grouped = !set_sizes_.empty();
  const size_t in_groups = std::accumulate(set_sizes_.begin(), set_sizes_.end(), size_t{0});
  if (grouped && in_groups != items_) {
    fail<ValueError>("the groups hold ", in_groups, " tensors, but the lists hold ", items_);
  }
  item_sets_.clear();
  for (size_t group = 0; group < set_sizes_.size(); ++group) {
    item_sets_.insert(item_sets_.end(), set_sizes_[group], group);
  }
  for (int slot = 0; slot < given(); ++slot) {
    if (given_[slot].spread() != Spread::Sets) continue;
    const size_t wanted = grouped ? set_sizes_.size() : items_;
    if (given_[slot].size() != wanted) {
      fail<ValueError>(name(slot), " has ", given_[slot].size(), " numbers, but needs ", wanted,
                       grouped ? ", one for each group" : ", one for each tensor");
    }
    for (size_t item = item_sets_.size(); item < items_; ++item) item_sets_.push_back(item);
  }
}

void Arguments::check_entries() {
  int first_slot = -1;
  size_t first_index = 0;
  device_ = Device();
  accumulator_ = DType::Float32;
  for (int slot = 0; slot < given(); ++slot) {
    for (size_t i = 0; i < given_[slot].size(); ++i) {
      const View view = given_[slot][i].view;
      const auto who = [&] { return entry_label(slot, i); };
      if (!view.present()) {
        if (slot < first_result_ || is_new(slot) || is_derived_) continue;
        fail<TypeError>(who(), " is missing, but must be a tensor");
      }
      if (view.rank > kMaxRank) {
        fail<ValueError>(who(), " has ", view.rank, " dimensions, but the limit is ", kMaxRank);
      }
      if (!extent_of(shape_of(view), strides_of(view))) {
        fail<ValueError>(who(), " has shape ", shape_of(view), " and strides ", strides_of(view),
                         ", which are out of range");
      }
      if (!can_lie(view.dtype, shape_of(view), strides_of(view)))
        fail<ValueError>(who(), " has strides ", strides_of(view), ", but ", kPackingNeed);
      if (is_scalar(slot) && count_of(shape_of(view)) != 1) {
        fail<ValueError>(who(), " has shape ", shape_of(view), ", but must have one element");
      }
      if (first_slot < 0) {
        first_slot = slot;
        first_index = i;
        device_ = view.device;
      } else if (view.device != device_) {
        fail<ValueError>(who(), " is on ", view.device, ", but ",
                         entry_label(first_slot, first_index), " is on ", device_);
      }
      if (slot < inputs_ && view.dtype == DType::Float64) accumulator_ = DType::Float64;
    }
  }
}

void Arguments::check() {
  check_lengths();
  check_entries();
}

void Arguments::signature(size_t item, bool is_made_up, Signature& into) const {
  using Form = ArgumentType::Form;
  into.accumulator = accumulator_;
  into.rank = 0;
  into.is_list = is_derived_ && is_list_;
  into.types.assign(given(), {});
  bool has_dimensions = false;
  for (int slot = 0; slot < given(); ++slot) {
    const bool is_added = slot >= inputs_ && std::cmp_less(slot, kernel_->tensors.size());
    // A derived kernel's first added tensor is the layout, which it never reads.
    if (is_new(slot) || (is_added && slot == inputs_)) continue;
    ArgumentType& type = into.types[slot];
    const bool per_item = given_[slot].spread() != Spread::One;
    if (is_made_up && per_item) {
      type = {is_scalar(slot) ? Form::Scalar : Form::Tensor, DType::Float32, true};
      continue;
    }
    const size_t index = index_of(slot, item);
    const auto [form, view] = given_[slot][index];
    switch (form) {
      case Scalar::Form::Absent: type.per_item = is_added && per_item; break;
      case Scalar::Form::Number: type = {Form::Number, view.dtype, per_item}; break;
      case Scalar::Form::Constant:
        type = {Form::Constant, view.dtype, false, given_[slot].word(index)};
        break;
      case Scalar::Form::Tensor:
        // The incoming gradient of a total is a scalar, like the total.
        if (is_scalar(slot) || (is_added && count_of(shape_of(view)) == 1)) {
          type = {Form::Scalar, view.dtype, per_item};
          break;
        }
        // Only a gradient has to know whether the items share a tensor.
        type = {view.rank == 0 && slot < inputs_ ? Form::ZeroDim : Form::Tensor, view.dtype,
                is_derived_ && per_item};
        has_dimensions |= type.form == Form::Tensor && slot < inputs_;
    }
  }
  for (ArgumentType& type : into.types) {
    if (type.form == Form::ZeroDim && (!has_dimensions || kernel_->by_size))
      type.form = Form::Tensor;
  }
}

}  // namespace lanewise
