// From a call to its launches.
//
//     arguments  copies the call, and notices what has changed since the last one
//     batch      sorts the items by signature; each batch gets a schedule
//     item       broadcasts one item's shapes, and describes its results
//     scratch    gives each item its part of each buffer
//     dispatch   collects the items of one stage, and makes their table
//
// If only addresses and numbers differ from a recent call's, a call skips all that, and refills the
// tables. A call that is planned anew builds on the memory of the plan that it replaces, through
// core/recycled.h.
#pragma once

#include <string>
#include <vector>

#include "plan/dispatch.h"
#include "plan/memory_check.h"

namespace lanewise {

/// All that follows from a call's description.
struct Planned {
  /// Arguments::describe's. It is empty unless this is whole, and worth keeping.
  std::vector<int64_t> description_;
  /// The arguments' new results, while another plan is in use.
  std::vector<Slot> new_results_;
  Recycled<Batch> batches_;
  /// By item: its batch, or kGap.
  Recycled<int> batch_of_;
  /// The first batch's.
  Recycled<Result> results_;
  std::vector<Use> uses_;
  int64_t elements_ = 0;
  MemoryCheck memory_;
  Scratch scratch_;
  Recycled<Dispatch> dispatches_;
  Recycled<Launch> launches_;
};

class Plan::State : Planned {
 public:
  void bind(const Kernel& kernel, const Call& call);
  void run(Stream stream);
  std::vector<std::string> emit(const Backend& backend, std::string_view target) const;

  /// Checks a call and describes its results, but looks at no address and no device. The plan
  /// cannot run after this.
  void outline(const Kernel& kernel, const Call& call);

  const Arguments& arguments() const { return arguments_; }
  int64_t elements() const { return elements_; }
  /// By slot, for all signatures together.
  const std::vector<Use>& uses() const { return uses_; }
  size_t results() const { return results_.size(); }
  bool is_list(size_t result) const;
  /// Whether a result is one vector, with an element for each item of the lists.
  bool is_vector(size_t result) const {
    return arguments_.is_list() && results_[result].like < 0 &&
           results_[result].domain == Scope::item();
  }
  std::span<const Batch> batches() const { return batches_; }
  /// Null for a gap.
  const Batch* batch_of(size_t item) const;
  Item item(size_t position) const;
  /// The tensor whose memory order `element_index` follows. It has no address.
  View leader(size_t item) const;

  /// Gives the lists of a derived kernel their full length, and the gradients that are one tensor
  /// that tensor.
  void complete_gradients(std::vector<Results::Item>& results) const;

 private:
  static constexpr int kGap = -1;

  bool recall(uint64_t kernel_serial);
  void plan(Kernel::Cache& kernel, bool dispatches);
  void compile_ahead();
  bool is_gap(const Kernel::Cache& kernel, size_t position) const;
  int batch_for(Kernel::Cache& kernel, size_t position);
  bool schedule_batches(Kernel::Cache& kernel);
  bool batches_agree() const;
  void start_results(std::span<const Result> results);
  void check_results(const Batch& batch) const;
  void gather_uses();
  void add_items(bool dispatches);
  void add_to_stage(const Batch& batch, const Stage& stage, size_t set);
  void plan_memory_check(bool is_derived);
  void allocate_results(const Allocator& allocate);

  /// Zero unless the last call passed every check.
  uint64_t kernel_serial_ = 0;
  Arguments arguments_;
  Runtime* runtime_ = nullptr;
  /// Better kernels may have been compiled since this plan chose its own.
  bool is_outdated_ = false;

  /// Of other shapes, the latest first.
  std::vector<Planned> earlier_;

  // Reused from call to call, or from item to item.
  std::vector<int64_t> wanted_;
  Signature signature_;
  Item item_;
  Recycled<Part> parts_;
};

}  // namespace lanewise
