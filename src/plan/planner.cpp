#include "plan/planner.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/float_mode.h"
#include "core/lock.h"
#include "core/shape.h"

namespace lanewise {
namespace {

/// What two schedules must have in common to share a call's totals.
Recycled<Buffer> totals_of(const Schedule& schedule, bool with_rounds) {
  Recycled<Buffer> totals;
  for (Buffer buffer : schedule.buffers) {
    if (buffer.total < 0) continue;
    if (!with_rounds)
      buffer = {Buffer::Holds::Values, buffer.type, buffer.op, {}, buffer.to, buffer.total};
    totals.push_back(buffer);
  }
  std::ranges::sort(totals);
  return totals;
}

size_t count_recordings(const Kernel::Cache& kernel) {
  const std::scoped_lock lock(setup_mutex());
  return kernel.root->recordings.size();
}

/// By insertion, since std::stable_sort allocates.
void sort_by_round(std::span<Dispatch> dispatches) {
  const auto turn = [](const Dispatch& each) {
    return std::pair(each.stage().round, each.stage().is_once);
  };
  for (auto next = dispatches.begin(); next != dispatches.end(); ++next) {
    const auto place = std::ranges::upper_bound(dispatches.begin(), next, turn(*next), {}, turn);
    std::rotate(place, next, next + 1);
  }
}

/// Whether all items write one tensor, rather than one each.
bool is_shared(const Result& result) { return result.like < 0 && result.domain.is_scalar(); }

}  // namespace

void Plan::State::bind(const Kernel& kernel, const Call& call) {
  const DefaultFloatMode float_mode;
  Kernel::Cache& cache = *kernel.cache();
  const uint64_t planned_for = std::exchange(kernel_serial_, 0);
  if (arguments_.take(cache, call) || planned_for != cache.serial || is_outdated_ ||
      runtime_->is_closed()) {
    if (std::exchange(is_outdated_, false)) description_.clear();
    arguments_.check();
    runtime_ = &runtime(arguments_.device());
    if (!recall(cache.serial)) {
      const size_t recordings = count_recordings(cache);
      const bool replaces_none = uses_.empty();
      plan(cache, true);
      // A body is the user's code, and may have given an argument other memory.
      if (count_recordings(cache) != recordings) return bind(kernel, call);
      plan_memory_check(cache.is_derived());
      launches_.clear();
      for (Dispatch& each : dispatches_)
        launches_.push_back(each.prepare(arguments_, *runtime_, elements_));
      description_ = wanted_;
      if (replaces_none) stock_blocks();
    }
  }
  memory_.check(arguments_);
  allocate_results(call.allocate);
  for (Batch& batch : batches_) batch.evaluate_numbers(arguments_);
  kernel_serial_ = cache.serial;
}

// A model calls one norm on a few shapes in turn. Long lists are seldom used so, and their plans
// are large. If none is found, the oldest comes into use, to be planned over.
bool Plan::State::recall(uint64_t kernel_serial) {
  constexpr size_t kMostEarlier = 7;
  constexpr size_t kMostItems = 16;
  wanted_.clear();
  if (arguments_.items() > kMostItems) return false;
  wanted_.push_back(static_cast<int64_t>(kernel_serial));
  wanted_.push_back(reinterpret_cast<intptr_t>(runtime_));
  arguments_.describe(wanted_);
  if (description_ != wanted_) {
    auto found = std::ranges::find(earlier_, wanted_, &Planned::description_);
    if (found == earlier_.end()) {
      if (description_.empty()) return false;
      if (earlier_.size() < kMostEarlier) earlier_.emplace_back();
      found = earlier_.end() - 1;
    }
    arguments_.swap_new_results(new_results_);
    std::swap<Planned>(*this, *found);
    arguments_.swap_new_results(new_results_);
    std::rotate(earlier_.begin(), found, found + 1);
  }
  memory_.forget_addresses();
  for (Dispatch& each : dispatches_) each.forget_addresses();
  return description_ == wanted_;
}

void Plan::State::outline(const Kernel& kernel, const Call& call) {
  const DefaultFloatMode float_mode;
  kernel_serial_ = 0;
  arguments_.take(*kernel.cache(), call);
  arguments_.check();
  plan(*kernel.cache(), false);
}

void Plan::State::run(Stream stream) {
  if (kernel_serial_ == 0) throw ValueError("a plan must be bound before it runs");
  if (dispatches_.empty()) return;
  if (is_compile_only(stream)) return compile_ahead();
  if (is_recording(stream) && !runtime_->can_record()) {
    arguments_.fail<ValueError>("stream is a Vulkan Recording, but the tensors are on ",
                                arguments_.device());
  }
  const auto fill = [this](uint64_t address) {
    for (Dispatch& each : dispatches_) each.fill(arguments_, scratch_, address);
  };
  runtime_->submit(stream, {launches_, scratch_.bytes(), fill});
}

void Plan::State::compile_ahead() {
  if (arguments_.device().is_host()) return;  // the CPU has no compiler to wait for
  for (const Dispatch& each : dispatches_) each.compile_ahead(arguments_, *runtime_);
  is_outdated_ = true;
}

std::vector<std::string> Plan::State::emit(const Backend& backend, std::string_view target) const {
  if (kernel_serial_ == 0) throw ValueError("a plan must be bound before it has a source");
  std::vector<std::string> sources;
  for (const Dispatch& each : dispatches_) sources.push_back(backend.emit(each.program(), target));
  return sources;
}

void Plan::State::plan(Kernel::Cache& kernel, bool dispatches) {
  description_.clear();
  dispatches_.clear();
  batches_.clear();
  results_.clear();
  scratch_.clear();
  elements_ = 0;
  uses_.assign(arguments_.given(), {});
  batch_of_.assign(arguments_.items(), kGap);
  if (!schedule_batches(kernel)) return;
  start_results(batches_[0].schedule->results);
  for (Batch& batch : batches_) {
    check_results(batch);
    scratch_.add_regions(batch);
  }
  gather_uses();
  add_items(dispatches);
  scratch_.place();
  sort_by_round(dispatches_);
}

bool Plan::State::is_gap(const Kernel::Cache& kernel, size_t position) const {
  const int slot = kernel.definition.gaps_in;
  return slot >= 0 && !arguments_.entry(slot, position).view.present();
}

int Plan::State::batch_for(Kernel::Cache& kernel, size_t position) {
  const bool is_made_up = position >= batch_of_.size() || is_gap(kernel, position);
  arguments_.signature(position, is_made_up, signature_);
  auto known = std::ranges::find(batches_, signature_, &Batch::types);
  const auto label = [&](int slot) { return arguments_.label(slot, position); };
  const Recording* const recording =
      known != batches_.end() ? known->recording : &recording_for(kernel, signature_, label);
  if (recording->rank_needed == 0 && !kernel.is_derived()) {
    if (known != batches_.end()) return static_cast<int>(known - batches_.begin());
    batches_.push_back({signature_, recording, signature_, position});
    return static_cast<int>(batches_.size()) - 1;
  }
  Signature shaped = signature_;
  item_.read(arguments_, position, *recording);
  item_.add_shapes(arguments_, *recording, kernel.is_derived(), shaped);
  const auto index = std::ranges::find(batches_, shaped, &Batch::signature) - batches_.begin();
  if (std::cmp_equal(index, batches_.size()))
    batches_.push_back({signature_, recording, shaped, position});
  return static_cast<int>(index);
}

/// False if there is nothing to run.
bool Plan::State::schedule_batches(Kernel::Cache& kernel) {
  const auto schedule_all = [&](Variant variant) {
    for (Batch& batch : batches_) {
      const auto label = [&](int slot) { return arguments_.label(slot, batch.position); };
      batch.schedule = schedule_for(kernel, batch.signature, variant, label);
    }
  };
  const int gaps_in = kernel.definition.gaps_in;
  for (size_t position = 0; position < arguments_.items(); ++position) {
    if (!is_gap(kernel, position)) batch_of_[position] = batch_for(kernel, position);
  }
  if (!batches_.empty()) {
    schedule_all(Variant::Plain);
    if (!batches_agree()) schedule_all(Variant::Lockstep);
    return true;
  }
  if (gaps_in >= 0 && arguments_.given() == arguments_.first_result()) return false;
  // Empty lists have no dtypes. A kernel that takes float32 still gives its totals.
  try {
    batch_for(kernel, 0);
    schedule_all(Variant::NoItems);
    return true;
  } catch (const TypeError&) {
    if (gaps_in >= 0) throw;
    batches_.clear();
    const int count = std::max(arguments_.given() - arguments_.first_result(), 1);
    start_results(Recycled<Result>(count, {Scope::element(), DType::Float32}));
    return false;
  }
}

/// Whether the schedules can run side by side as they are.
bool Plan::State::batches_agree() const {
  const Schedule& first = *batches_[0].schedule;
  for (const Batch& batch : std::span(batches_).subspan(1)) {
    if (totals_of(*batch.schedule, true) != totals_of(first, true)) return false;
  }
  // One batch must not read a scalar that another has written.
  for (const Batch& reader : batches_) {
    for (const Batch& writer : batches_) {
      if (&reader == &writer || reader.schedule->has_prologue()) continue;
      for (int slot = 0; slot < arguments_.first_result(); ++slot) {
        const Use& use = writer.schedule->uses[slot];
        const bool is_written = use.is_raised || use.is_written_by_items;
        if (is_written && reader.schedule->uses[slot].is_read) return false;
      }
    }
  }
  return true;
}

void Plan::State::check_results(const Batch& batch) const {
  const auto agrees = [](const Result& a, const Result& b) {
    return is_shared(a) == is_shared(b) &&
           (!is_shared(a) || (a.domain == b.domain && a.dtype == b.dtype));
  };
  const Schedule& first = *batches_[0].schedule;
  const Schedule& own = *batch.schedule;
  if (&own == &first) return;
  if (!std::ranges::equal(own.results, results_, agrees) || own.ending != first.ending ||
      totals_of(own, false) != totals_of(first, false)) {
    arguments_.fail<TypeError>(arguments_.label(0, batch.position),
                               " gives other kinds of results ",
                               "or totals than the first place of the lists does");
  }
}

bool Plan::State::is_list(size_t result) const {
  const Result& own = results_.at(result);
  if (own.like >= 0) return arguments_[own.like].spread() != Slot::Spread::One;
  return !is_shared(own) && arguments_.is_list();
}

/// Describes or checks the totals and the vectors of per-tensor results. The rest go by item.
void Plan::State::start_results(std::span<const Result> results) {
  results_.assign(results.begin(), results.end());
  const auto items = static_cast<int64_t>(arguments_.items());
  const int64_t stride = 1;
  for (size_t k = 0; k < results_.size(); ++k) {
    const int slot = arguments_.first_result() + static_cast<int>(k);
    const bool is_new = arguments_.is_new(slot);
    if (is_new)
      arguments_.fresh(slot).restart(is_list(k) ? Slot::Spread::Items : Slot::Spread::One);
    if (!is_shared(results_[k])) continue;
    const bool is_total = results_[k].domain == Scope::call();
    const View wanted{nullptr,
                      &items,
                      &stride,
                      static_cast<int16_t>(is_total ? 0 : 1),
                      results_[k].dtype,
                      true,
                      arguments_.device()};
    if (is_new) arguments_.fresh(slot).describe(wanted);
    const Slot& out = arguments_[slot];
    if (out.spread() != Slot::Spread::One ||
        (is_total ? count_of(shape_of(out[0].view)) != 1
                  : !std::ranges::equal(shape_of(out[0].view), shape_of(wanted)))) {
      arguments_.fail<ValueError>(arguments_.entry_label(slot, 0), " takes a reduction, so it ",
                                  "must be one tensor of shape ", shape_of(wanted));
    }
  }
}

void Plan::State::gather_uses() {
  for (int slot = 0; slot < arguments_.given(); ++slot) {
    Use& all = uses_[slot];
    for (const Batch& batch : batches_) {
      const Use& use = batch.schedule->uses[slot];
      for (bool Use::*const flag :
           {&Use::is_read, &Use::is_written, &Use::is_written_early, &Use::is_written_by_items,
            &Use::differs_by_item, &Use::is_written_once}) {
        all.*flag |= use.*flag;
      }
    }
    if (slot >= arguments_.first_result() || arguments_.items() <= 1) continue;
    // The items would race for one scalar, or a total would have many places to go.
    const bool is_listed = arguments_[slot].spread() != Slot::Spread::One;
    if (is_listed ? all.is_written_once
                  : all.is_written_by_items && (all.differs_by_item || all.is_read)) {
      arguments_.fail<ValueError>(arguments_.label(slot, 0), " is written, so it needs one tensor ",
                                  "for each value: a list for the tensors', one for a total");
    }
  }
}

void Plan::State::add_to_stage(const Batch& batch, const Stage& stage, size_t set) {
  Visit visit(arguments_, batch, stage, item_, parts_);
  if (visit.is_empty) return;
  auto found = std::ranges::find_if(dispatches_, [&](const Dispatch& each) {
    return &each.stage() == &stage && each.size_class() == visit.size_class;
  });
  if (found == dispatches_.end()) {
    // It goes before the later stages of its schedule, which earlier items may have begun.
    const Stage* const end = &batch.schedule->stages.back();
    found = std::ranges::find_if(dispatches_, [&](const Dispatch& each) {
      return std::greater()(&each.stage(), &stage) && std::less_equal()(&each.stage(), end);
    });
    found = dispatches_.emplace(found, stage, batch, visit.size_class);
  }
  found->add(arguments_, item_, set, std::move(visit.layout), parts_);
}

void Plan::State::add_items(bool dispatches) {
  Batch& first = batches_[0];
  for (size_t position = 0; position < arguments_.items(); ++position) {
    if (batch_of_[position] == kGap) continue;
    Batch& batch = batches_[batch_of_[position]];
    const size_t set = batch.add(arguments_, position);
    item_.read(arguments_, position, *batch.recording);
    item_.fit(arguments_, *batch.schedule, position == first.position);
    elements_ = std::min(elements_ + *count_of(item_.shape.span()), kMaxExtent);
    if (!dispatches) continue;
    scratch_.claim(batch, item_.shape, parts_);
    for (const Stage& stage : batch.schedule->stages) {
      if (!stage.is_once) add_to_stage(batch, stage, set);
    }
  }

  // The first item stands for the call in the stages that run once. Without any, what is not a list
  // does.
  const std::vector<Stage>& stages = first.schedule->stages;
  const bool has_items = !first.sets.empty();
  if (has_items && std::ranges::none_of(stages, &Stage::is_once)) return;
  item_.read(arguments_, first.position, *first.recording);
  if (!has_items) first.sets.push_back(0);
  if (arguments_.items() == 0) item_.fit(arguments_, *first.schedule, true);
  scratch_.whole(first, parts_);
  for (const Stage& stage : stages) {
    if (dispatches && stage.is_once) add_to_stage(first, stage, 0);
  }
}

void Plan::State::plan_memory_check(bool is_derived) {
  Recycled<MemoryCheck::Use> uses;
  for (int slot = 0; slot < arguments_.given(); ++slot) {
    const int result = slot - arguments_.first_result();
    const Scope domain = result < 0 || results_.empty() ? Scope() : results_[result].domain;
    const bool is_tensor =
        result >= 0 ? !domain.is_scalar() : std::cmp_less(slot, arguments_.kernel().tensors.size());
    const Use& use = uses_[slot];
    uses.push_back({.written = use.is_written,
                    .written_last = domain == Scope::call(),
                    .by_element = is_tensor,
                    .is_written_early = use.is_written_early,
                    .is_unused = is_derived && !use.is_read && !use.is_written});
  }
  memory_.plan(arguments_, std::move(uses));
}

void Plan::State::allocate_results(const Allocator& allocate) {
  for (size_t k = 0; k < results_.size(); ++k) {
    const int slot = arguments_.first_result() + static_cast<int>(k);
    if (!arguments_.is_new(slot)) continue;
    if (!allocate) arguments_.fail<ValueError>("needs out, or an allocator for its results");
    Slot& tensors = arguments_.fresh(slot);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const View wanted = tensors[i].view;
      if (wanted.present())
        tensors.set_word(i, reinterpret_cast<uintptr_t>(allocate(k, i, wanted)));
    }
  }
}

const Batch* Plan::State::batch_of(size_t item) const {
  return batch_of_[item] == kGap ? nullptr : &batches_[batch_of_[item]];
}

Item Plan::State::item(size_t position) const {
  Item item;
  item.read(arguments_, position, *batch_of(position)->recording);
  return item;
}

View Plan::State::leader(size_t position) const {
  return item(position).leader(arguments_, *batch_of(position)->schedule);
}

void Plan::State::complete_gradients(std::vector<Results::Item>& results) const {
  for (size_t k = 0; k < results.size(); ++k) {
    std::vector<Tensor>& tensors = results[k].tensors;
    tensors.resize(arguments_[arguments_.first_result() + static_cast<int>(k)].size());
    for (size_t item = 0; item < std::min(tensors.size(), batch_of_.size()); ++item) {
      const int same_as = batch_of(item)->schedule->results[k].same_as;
      if (same_as >= 0) tensors[item] = results[same_as].tensors[item];
    }
  }
}

}  // namespace lanewise
