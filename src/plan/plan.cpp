#include "lanewise/plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/float_mode.h"
#include "core/lock.h"
#include "core/shape.h"
#include "plan/memory_check.h"
#include "plan/pass.h"

namespace lanewise {

class Plan::State {
 public:
  void bind(const Kernel& kernel, const Call& call) {
    const DefaultFloatMode float_mode;
    // Until this call has passed every check, the plan is good for nothing.
    const uint64_t planned_for = std::exchange(kernel_serial_, 0);
    if (arguments_.take(kernel.definition(), call) || planned_for != kernel.cache()->serial) {
      arguments_.check();
      runtime_ = &runtime(arguments_.device());
      const size_t traces = count_traces(kernel);
      plan(kernel);
      // A body is the user's code, and may have given an argument other memory.
      if (count_traces(kernel) != traces) return bind(kernel, call);
      launches_.clear();
      for (Pass& pass : passes_) launches_.push_back(pass.prepare(arguments_, *runtime_));
    }
    memory_.check(arguments_);
    allocate_results(call.allocate);
    for (Batch& batch : batches_) batch.evaluate_numbers(arguments_);
    kernel_serial_ = kernel.cache()->serial;
  }

  void run(Stream stream) {
    if (kernel_serial_ == 0) throw ValueError("a plan must be bound before it runs");
    if (passes_.empty()) return;
    const auto fill = [this](uint64_t scratch) {
      for (Pass& pass : passes_) pass.fill(arguments_, scratch_, scratch);
    };
    runtime_->submit(stream, {launches_, scratch_.bytes, fill});
  }

  std::vector<std::string> emit(const Backend& backend, std::string_view target) const {
    if (kernel_serial_ == 0) throw ValueError("a plan must be bound before it has a source");
    std::vector<std::string> sources;
    sources.reserve(passes_.size());
    for (const Pass& pass : passes_) {
      sources.push_back(backend.emit(pass.program(), target));
    }
    return sources;
  }

 private:
  friend class Plan;
  using Kind = Result::Kind;

  static size_t count_traces(const Kernel& kernel) {
    const std::scoped_lock lock(setup_mutex());
    return kernel.cache()->traced.size();
  }

  void plan(const Kernel& kernel) {
    passes_.clear();
    batches_.clear();
    results_.clear();
    uses_.assign(arguments_.given(), {});
    if (arguments_.rows() == 0 && kernel.definition().gaps_in < 0) plan_empty_lists(kernel);
    for (size_t row = 0; row < arguments_.rows(); ++row) {
      const int gaps_in = kernel.definition().gaps_in;
      if (gaps_in >= 0 && !arguments_.entry(gaps_in, row).view.present()) continue;
      batch_for(kernel, row).add_row(arguments_, row);
    }
    plan_reduced_results();
    memory_.plan(arguments_, uses_);
    plan_scratch();
    plan_passes();
  }

  /// Empty lists have no dtypes. A kernel that takes float32 still gives its totals.
  void plan_empty_lists(const Kernel& kernel) {
    try {
      Batch& batch = batch_for(kernel, 0);
      const auto is_listed = [](const ArgumentType& type) {
        return type.per_tensor && type.form == ArgumentType::Form::Scalar;
      };
      if (std::ranges::none_of(batch.signature.types, is_listed)) batch.group_rows.push_back(0);
    } catch (const TypeError&) {
      const int count = std::max(arguments_.given() - arguments_.first_result(), 1);
      set_results(std::vector<Result>(count, {Kind::Elements, DType::Float32}));
    }
  }

  void set_results(const std::vector<Result>& results) {
    results_ = results;
    for (int slot = arguments_.first_result(); const Result& result : results_) {
      const bool is_list = result.kind == Kind::Elements && arguments_.is_list();
      if (arguments_.is_new(slot)) {
        arguments_.fresh(slot).restart(is_list ? Slot::Spread::Rows : Slot::Spread::One);
      }
      ++slot;
    }
  }

  Batch& batch_for(const Kernel& kernel, size_t row) {
    arguments_.signature(row, signature_);
    const auto known = std::ranges::find(batches_, signature_, &Batch::signature);
    if (known != batches_.end()) return *known;

    const auto label = [&](int slot) { return arguments_.label(slot, row); };
    const auto stages = stages_for(kernel, signature_, label);
    if (batches_.empty()) set_results(stages->results);
    const auto agrees = [](const Result& a, const Result& b) {
      return a.kind == b.kind && (a.kind == Kind::Elements || a.dtype == b.dtype);
    };
    if (!batches_.empty() && (!std::ranges::equal(stages->results, results_, agrees) ||
                              stages->reductions != batches_[0].stages->reductions)) {
      arguments_.fail<TypeError>(label(0), " gives other kinds of results than the first place of ",
                                 "the lists does");
    }
    if (stages->contested >= 0 && arguments_.rows() > 1) {
      arguments_.fail<ValueError>(label(stages->contested), " is written, so it needs one tensor ",
                                  "for each value: a list for the tensors', one for a total");
    }
    note_uses(*stages);
    return batches_.emplace_back(Batch{signature_, stages});
  }

  void note_uses(const Stages& stages) {
    for (int slot = 0; slot < arguments_.given(); ++slot) {
      const bool is_result = slot >= arguments_.first_result();
      const Kind kind =
          is_result ? stages.results[slot - arguments_.first_result()].kind : Kind::Elements;
      uses_[slot].written |= stages.written[slot];
      uses_[slot].written_last = kind == Kind::Total;
      uses_[slot].by_element = is_result ? kind == Kind::Elements
                                         : std::cmp_less(slot, arguments_.kernel().tensors.size());
    }
  }

  void plan_reduced_results() {
    const auto rows = static_cast<int64_t>(arguments_.rows());
    const int64_t stride = 1;
    for (size_t k = 0; k < results_.size(); ++k) {
      if (results_[k].kind == Kind::Elements) continue;
      const int slot = arguments_.first_result() + static_cast<int>(k);
      const bool is_total = results_[k].kind == Kind::Total;
      const View wanted{nullptr,
                        &rows,
                        &stride,
                        static_cast<int16_t>(is_total ? 0 : 1),
                        results_[k].dtype,
                        true,
                        arguments_.device()};
      if (arguments_.is_new(slot)) arguments_.fresh(slot).describe(wanted);
      const Slot& out = arguments_[slot];
      if (out.spread() != Slot::Spread::One ||
          (is_total ? count_of(shape_of(out[0].view)) != 1
                    : !std::ranges::equal(shape_of(out[0].view), shape_of(wanted)))) {
        arguments_.fail<ValueError>(arguments_.entry_label(slot, 0), " takes a reduction, so it ",
                                    "must be one tensor of shape ", shape_of(wanted));
      }
    }
  }

  void plan_scratch() {
    constexpr uint64_t kAlignment = 16;
    scratch_ = {};
    elements_ = 0;
    const bool reduces = !batches_.empty() && !batches_[0].stages->reductions.empty();
    std::vector<uint64_t>& firsts = scratch_.first_chunks;
    if (reduces) firsts.resize(arguments_.rows() + 1);
    for (const Batch& batch : batches_) {
      scratch_.carried_bytes =
          std::max<uint64_t>(scratch_.carried_bytes, batch.stages->carried_bytes);
      for (const Batch::Row& row : batch.rows) {
        elements_ = std::min(elements_ + row.count, kMaxExtent);
        if (reduces) firsts[row.position + 1] = (row.count + kSumChunk - 1) / kSumChunk;
      }
    }
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
    for (size_t k = 0; reduces && k < batches_[0].stages->reductions.size(); ++k) {
      const int size = size_of(batches_[0].stages->reductions[k].type);
      scratch_.partials.emplace_back(scratch_.bytes, size);
      scratch_.bytes += (firsts.back() * size + kAlignment - 1) / kAlignment * kAlignment;
    }
    scratch_.carried = scratch_.bytes;
    scratch_.bytes += arguments_.rows() * scratch_.carried_bytes;
  }

  void plan_passes() {
    const auto add = [&](const std::optional<Stage>& stage, const Batch& batch,
                         std::vector<Batch::Row> rows, std::span<Layout> layouts = {}) {
      if (stage && !rows.empty()) passes_.emplace_back(*stage, batch, std::move(rows), layouts);
    };
    const std::vector<uint64_t>& firsts = scratch_.first_chunks;
    for (const Batch& batch : batches_) add(batch.stages->prologue, batch, batch.rows);
    for (Batch& batch : batches_) {
      std::vector<Batch::Row> rows = batch.rows;
      std::erase_if(rows, [](const Batch::Row& row) { return row.count == 0; });
      add(batch.stages->elements, batch, std::move(rows), batch.layouts);
    }
    for (const Batch& batch : batches_) {
      if (!batch.stages->subtotals) continue;
      std::vector<Batch::Row> rows = batch.rows;
      for (Batch::Row& row : rows) {
        row.count = static_cast<int64_t>(firsts[row.position + 1] - firsts[row.position]);
      }
      add(batch.stages->subtotals, batch, std::move(rows));
    }
    if (firsts.empty() || batches_[0].group_rows.empty()) return;
    // With no rows there was no prologue to carry anything.
    if (arguments_.rows() > 0 || scratch_.carried_bytes == 0) {
      add(batches_[0].stages->totals, batches_[0], {{0, 0, static_cast<int64_t>(firsts.back())}});
    }
  }

  void allocate_results(const Allocator& allocate) {
    for (size_t k = 0; k < results_.size(); ++k) {
      const int slot = arguments_.first_result() + static_cast<int>(k);
      if (!arguments_.is_new(slot)) continue;
      if (!allocate) arguments_.fail<ValueError>("needs out, or an allocator for its results");
      Slot& tensors = arguments_.fresh(slot);
      for (size_t i = 0; i < tensors.size(); ++i) {
        tensors.set_word(i, reinterpret_cast<uintptr_t>(allocate(k, i, tensors[i].view)));
      }
    }
  }

  uint64_t kernel_serial_ = 0;
  Arguments arguments_;
  Runtime* runtime_ = nullptr;
  Signature signature_;
  std::vector<Batch> batches_;
  std::vector<Result> results_;
  std::vector<MemoryCheck::Use> uses_;
  MemoryCheck memory_;
  ScratchMap scratch_;
  int64_t elements_ = 0;
  std::vector<Pass> passes_;
  std::vector<Launch> launches_;
};

Plan::Plan() : state_(std::make_unique<State>()) {}
Plan::~Plan() = default;
Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;

void Plan::bind(const Kernel& kernel, const Call& call) { state_->bind(kernel, call); }
void Plan::run(Stream stream) { state_->run(stream); }
Device Plan::device() const { return state_->arguments_.device(); }
int64_t Plan::elements() const { return state_->elements_; }
bool Plan::writes(size_t parameter) const { return state_->uses_.at(parameter).written; }
size_t Plan::results() const { return state_->results_.size(); }

bool Plan::is_list(size_t result) const {
  return state_->results_.at(result).kind == Result::Kind::Elements && state_->arguments_.is_list();
}

std::vector<std::string> Plan::emit(std::string_view backend, std::string_view target) const {
  return state_->emit(backend_named(backend), target);
}

}  // namespace lanewise
