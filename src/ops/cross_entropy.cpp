// The loss, as two formulas.
//
// A vocabulary is too wide for registers, and a row that is swept for its peak and again for its
// sum comes from memory twice. So the first formula sums up each run of logits against that run's
// own peak, and the second joins those summaries, which are tiny. As two kernels they read the
// logits once forward and once backward.
#include <limits>
#include <vector>

#include "core/shape.h"
#include "lanewise/activations.h"
#include "lanewise/layers.h"
#include "ops/reals.h"
#include "ops/registry.h"
#include "plan/places.h"

namespace lanewise {
namespace {

constexpr int64_t kRun = 1024;
constexpr int64_t kMostClasses = int64_t{1} << 32;
enum Reduction : uint8_t { kMean, kSum, kEachRow };

/// For each run: its peak; the sum of exp(logit - peak); and the target's logit, if it has that.
/// With smoothing also its part of the row's mean of peak - logit, and its share of the row.
std::vector<Value> summarize(Value logits, Value target, Value ignore_index, Value smoothing,
                             Value softcap) {
  Value z = ops::real(logits);
  if (!target.present() || !is_integer(target.dtype())) refuse_dtype(target, "must be an integer");
  if (!ignore_index.present() || !is_integer(ignore_index.dtype()))
    refuse_dtype(ignore_index, "must be an integer");
  if (softcap.present()) {
    // Both it and its inverse are rounded to float32.
    require((softcap >= 1e-30) & (softcap <= 1e30), softcap, "must be from 1e-30 to 1e30");
    z = tanh(z * (1 / softcap)) * softcap;
  }
  const Group run = Group::block(kRun);
  const Value classes = sum(ops::ones_like(z), kRow);
  const Value wanted = cast(target, DType::Int64, {}, true);
  // Indices of 32 bits take half the instructions to compare.
  const Value is_wanted = cast(index(-1), DType::UInt32) == cast(wanted, DType::UInt32);
  const Value is_out_of_range =
      ((wanted < 0) | (wanted >= classes) | (classes > kMostClasses)) & (wanted != ignore_index);

  // A run may be all -inf, as masked logits are.
  const double lowest = z.dtype() == DType::Float64 ? std::numeric_limits<double>::lowest()
                                                    : std::numeric_limits<float>::lowest();
  const Value peak = max(amax(detach(z), run), lowest);
  const Value spoiler = where(is_out_of_range, std::numeric_limits<double>::quiet_NaN(), 1);
  std::vector<Value> summaries{peak, sum(exp(z - peak), run) * spoiler,
                               sum(where(is_wanted, z, 0), run)};
  if (!ops::is_given(smoothing)) return summaries;
  require((smoothing >= 0) & (smoothing <= 1), smoothing, "must be from 0 to 1");
  summaries.push_back(sum(peak - z, run) / classes);
  summaries.push_back(sum(cast(ops::ones_like(z), z.dtype()), run) / classes);
  return summaries;
}

Value join(Value target, std::span<const Value> summaries, Value ignore_index, Value smoothing,
           int reduction) {
  const Value peaks = detach(summaries[0]);
  const Value peak = amax(peaks, kRow);
  Value gap = peak - sum(summaries[2], kRow);
  if (ops::is_given(smoothing)) {
    const Value mean_gap = sum(summaries[3] + detach(summaries[4]) * (peak - peaks), kRow);
    // A zero in a list or a tensor comes this far, and a masked logit makes that mean infinite.
    const Value is_dropped = (smoothing == 0) & !isfinite(mean_gap);
    gap = gap * (1 - smoothing) + where(is_dropped, 0, mean_gap) * smoothing;
  }
  const Value counts = amax(cast(target, DType::Int64, {}, true) != ignore_index, kRow);
  const Value loss = where(counts, log(sum(summaries[1] * exp(peaks - peak), kRow)) + gap, 0);
  return reduction == kEachRow ? loss : reduction == kSum ? sum(loss) : sum(loss) / sum(counts);
}

int reduction_of(std::string_view word) {
  static const ops::Parameter& reduction = ops::find("cross_entropy").parameters[5];
  return reduction.choice_of(word, "cross_entropy");
}

/// Tensors with one more axis, of size 1.
class WithLastAxis {
 public:
  explicit WithLastAxis(Tensors tensors) : tensors_(tensors) {}

  operator Tensors() const {
    return tensors_ ? Tensors(this, fetch, tensors_.size(), tensors_.is_list()) : Tensors();
  }

 private:
  static View fetch(const void* self, size_t index) {
    const auto& own = *static_cast<const WithLastAxis*>(self);
    View view = own.tensors_[index];
    if (!view.present()) return view;
    own.shape_.assign(view.shape, view.shape + view.rank);
    own.strides_.assign(view.strides, view.strides + view.rank);
    own.shape_.push_back(1);
    own.strides_.push_back(1);
    view.shape = own.shape_.data();
    view.strides = own.strides_.data();
    ++view.rank;
    return view;
  }

  Tensors tensors_;
  mutable Shape shape_;
  mutable Shape strides_;
};

Tensor without_last_axis(const Tensor& x) {
  return x.as_strided({x.shape().begin(), x.shape().end() - 1},
                      {x.strides().begin(), x.strides().end() - 1});
}

}  // namespace

Value cross_entropy(Value logits, Value target, Value ignore_index, std::string_view reduction,
                    Value label_smoothing, Value softcap) {
  return join(target, summarize(logits, target, ignore_index, label_smoothing, softcap),
              ignore_index, label_smoothing, reduction_of(reduction));
}

std::vector<ops::Operation> ops::losses() {
  using enum Parameter::Kind;
  const Parameter ignore_index{"ignore_index", Scalar, -100};
  const Parameter smoothing{
      .name = "label_smoothing", .kind = Scalar, .fallback = 0, .drops_zero = true};
  const Parameter reduction{"reduction", Word, "mean", {}, {"mean", "sum", "none"}};
  // The first takes the reduction too, so that every refusal comes before any launch.
  return {
      {.name = "cross_entropy",
       .doc = "The summaries of the logits' runs.",
       .parameters = {{"logits", Tensor},
                      {.name = "target", .kind = Tensor, .fit = Fit::PerRow},
                      ignore_index,
                      smoothing,
                      {"softcap", Scalar, kNoValue},
                      reduction},
       .formula =
           [](auto in, const Choices&) {
             in[3].node();
             return summarize(in[0], in[1], in[2], in[3], in[4]);
           },
       .results = kSomeResults,
       .part_of = "cross_entropy"},
      {.name = "cross_entropy_of_runs",
       .doc = "The loss, from those.",
       .parameters = {{.name = "target", .kind = Tensor, .fit = Fit::PerRow},
                      {"logits", Tensor},  // their peaks, by the name that the caller knows
                      {"mass", Tensor},
                      {"picked", Tensor},
                      {"gap", Tensor, kNoValue},
                      {"share", Tensor, kNoValue},
                      ignore_index,
                      smoothing,
                      reduction},
       .formula =
           [](auto in, const Choices& choices) {
             return std::vector{join(in[0], in.subspan(1, 5), in[6], in[7], choices[0])};
           },
       .part_of = "cross_entropy"},
  };
}

Results cross_entropy(Tensors logits, Tensors target, const CrossEntropyOptions& own,
                      const Options& options) {
  static const ops::Entry& first = ops::find("cross_entropy");
  static const ops::Entry& second = ops::find("cross_entropy_of_runs");
  const int reduction = reduction_of(own.reduction);
  const WithLastAxis targets(target);
  const Scalar smoothing = ops::without_zero(own.label_smoothing);
  const Results runs = first.with({reduction})
                           .kernel()({logits, targets, own.ignore_index, smoothing, own.softcap},
                                     {.stream = options.stream, .host = options.host});

  const auto summary = [&](size_t k) {
    if (k >= runs.size()) return Tensors();
    const Results::Item& item = runs.items()[k];
    return item.is_list ? Tensors(item.tensors) : Tensors(item.tensors[0]);
  };
  const WithLastAxis losses(options.out);
  Options last = options;
  if (reduction == kEachRow) last.out = losses;
  Results loss = second.with({reduction})
                     .kernel()({targets, summary(0), summary(1), summary(2), summary(3), summary(4),
                                own.ignore_index, smoothing},
                               last);
  if (reduction != kEachRow) return loss;
  if (options.out) return Places::as_results({&options.out, 1});
  Results::Item rows = loss.only();
  for (Tensor& each : rows.tensors) each = without_last_axis(each);
  return Results({rows});
}

}  // namespace lanewise
