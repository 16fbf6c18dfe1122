// A plan's own copy of a call's arguments, with what often changes apart from what seldom does.
#pragma once

#include <string>
#include <vector>

#include "core/recycled.h"
#include "core/text.h"
#include "lanewise/plan.h"
#include "schedule/kernel_cache.h"

namespace lanewise {

/// One argument of a call.
class alignas(64) Slot {  // threads fill neighbours
 public:
  /// What it has an entry for. A set is a run of items that share their numbers, as an optimizer's
  /// parameter group does; without Call::groups each item is a set.
  enum class Spread : uint8_t { One, Items, Sets };

  struct Entry {
    Scalar::Form form;
    /// Without its address. It has a dtype, but is not present, for a number.
    View view;
  };

  /// Copies an argument, and says whether anything but addresses and numbers has changed. On an
  /// error `size()` is the place of the entry at fault.
  bool take(const Argument& argument);

  /// Appends all that `take` compares.
  void append_description(std::vector<int64_t>& into) const;

  Spread spread() const { return spread_; }
  size_t size() const { return size_; }
  Entry operator[](size_t index) const;
  /// An address, or a number's bits.
  uint64_t word(size_t index) const { return words_[index]; }
  /// Counts the times that a word has changed.
  uint64_t version() const { return version_; }

  /// For a result without `out`: its tensors, described here and allocated on each call.
  void describe(const View& view);
  void restart(Spread spread);
  void set_word(size_t index, uint64_t word) {
    version_ += words_[index] != word ? 1 : 0;
    words_[index] = word;
  }

 private:
  bool take_entry(Scalar::Form form, const View& view, uint64_t word);
  /// Describes the next entry anew, and drops those after it.
  void replace_entry(int64_t header, const View& view);

  Spread spread_ = Spread::One;
  size_t size_ = 0;
  uint64_t version_ = 1;
  Recycled<uint64_t> words_;
  // For each entry: a header, then its shape and its strides.
  Recycled<int64_t> descriptions_;
  Recycled<size_t> starts_;
  size_t cursor_ = 0;
};

/// All the slots of a call. Each place of its lists is an item; a call without lists has one.
class Arguments {
 public:
  /// Says whether anything but addresses and numbers has changed.
  bool take(const Kernel::Cache& kernel, const Call& call);

  /// Checks the lists' lengths, the devices and the scalars' sizes.
  void check();

  /// Appends all that a plan depends on, which is all but addresses and numbers.
  void describe(std::vector<int64_t>& into) const;

  /// Only while a call is being bound.
  const Definition& kernel() const { return *kernel_; }
  /// The leading tensors, which broadcast to an item's shape.
  int inputs() const { return inputs_; }
  std::span<const Fit> fits() const { return fits_; }
  int first_result() const { return first_result_; }
  size_t items() const { return items_; }
  bool is_list() const { return is_list_; }
  Device device() const { return device_; }

  /// The slots that the caller filled; the others are results to allocate.
  int given() const { return static_cast<int>(given_.size()); }
  const Slot& operator[](int slot) const { return is_new(slot) ? fresh_[slot] : given_[slot]; }
  bool is_new(int slot) const { return slot >= given() || is_omitted_result_[slot]; }
  Slot& fresh(int slot);
  void swap_new_results(std::vector<Slot>& other) { fresh_.swap(other); }

  size_t set_of(size_t item) const { return item_sets_.empty() ? 0 : item_sets_[item]; }
  size_t index_of(int slot, size_t item) const;
  Slot::Entry entry(int slot, size_t item) const { return (*this)[slot][index_of(slot, item)]; }

  /// The item's dtypes and forms, but nothing of its shape. A call without items makes one up,
  /// whose lists are of float32.
  void signature(size_t item, bool is_made_up, Signature& into) const;

  std::string name(int slot) const;
  /// "grads[3]", for an entry or for a item.
  std::string entry_label(int slot, size_t index) const;
  std::string label(int slot, size_t item) const { return entry_label(slot, index_of(slot, item)); }

  template <class Error, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(text(kernel_->name, ": ", parts...));
  }

 private:
  bool is_scalar(int slot) const;
  bool take_slot(int slot, const Argument& argument);
  bool take_skip(const Tensors& skip_if);
  bool take_long_lists(std::span<const Argument> arguments);
  void check_lengths();
  void check_entries();

  const Definition* kernel_ = nullptr;
  std::span<const Fit> fits_;
  int inputs_ = 0;
  bool is_derived_ = false;
  int first_result_ = 0;
  std::vector<Slot> given_;
  std::vector<Slot> fresh_;
  std::vector<bool> is_omitted_result_;
  std::vector<size_t> set_sizes_;
  std::vector<size_t> item_sets_;
  size_t items_ = 0;
  bool is_list_ = false;
  Device device_;
  DType accumulator_ = DType::Float32;
};

}  // namespace lanewise
