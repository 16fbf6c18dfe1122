// The host's side of a step: it binds the kernels of update.h, and launches them in turn.
#include "lanewise/step.h"

#include <array>

#include "core/enums.h"
#include "core/text.h"
#include "ops/squares.h"
#include "optim/matrices.h"
#include "optim/state.h"
#include "optim/update.h"

namespace lanewise {
namespace {

constexpr size_t kSums = std::tuple_size_v<SquareSums>;

/// Makes `vector` anew, unless it is as wanted.
void keep_vector(Tensor& vector, int64_t size, DType dtype, Device device, Host& host) {
  const int64_t stride = 1;
  if (vector.data() == nullptr || vector.size() != size || vector.dtype() != dtype ||
      vector.device() != device) {
    vector = host.allocate({nullptr, &size, &stride, 1, dtype, true, device});
  }
}

bool checks_gradients(const StepOptions& options) {
  const bool may_overflow = options.scale || (options.found_inf && options.skipped_steps);
  return options.max_grad_norm || (may_overflow && !options.is_checked);
}

/// They are the last of the update's tensors.
void add_coded_lists(const Kernel& update, std::span<const Tensors> coded,
                     std::vector<Argument>& arguments) {
  const size_t wanted = update.definition().tensors.size() - arguments.size();
  if (!coded.empty() && coded.size() != wanted) {
    throw ValueError(text(update.definition().name, ": coded has ", coded.size(),
                          " lists, but needs ", wanted, ": codes and scales for each average"));
  }
  arguments.insert(arguments.end(), coded.begin(), coded.end());
  arguments.resize(update.definition().tensors.size());
}

}  // namespace

FusedStep::FusedStep(const Rule& rule)
    : rule_(rule),
      measure_(measure_kernel(rule)),
      update_(update_kernel(rule)),
      norm_lists_(rule.norms) {
  if (rule.finish) finish_ = finish_kernel(rule);
}

void FusedStep::check(std::span<const Argument> arguments, const Precision& precision) const {
  const Definition& own = rule_.kernel.definition();
  const size_t wanted = own.tensors.size() + own.scalars.size();
  if (arguments.size() != wanted) {
    throw TypeError(text(own.name, ": takes ", wanted, " arguments, but got ", arguments.size()));
  }
  check_enum(precision.rounding, kRoundingCount, own.name, ": rounding");
  if (precision.rounding != Rounding::NearestEven && precision.rounding != Rounding::Stochastic) {
    throw ValueError(text(own.name, ": rounding is ", name(precision.rounding),
                          ", but must be nearest_even or stochastic"));
  }
}

bool FusedStep::measure(const Argument& grads, const StepOptions& options, Host& host) {
  if (grads.size() == 0) return false;
  // The sums lie side by side, so that one all-reduce takes them.
  const auto place = [this, &host](size_t result, size_t /*index*/, const View& wanted) {
    const bool is_sum = result < kSums;
    Tensor& vector = is_sum ? sums_ : skipped_before_;
    keep_vector(vector, is_sum ? kSums : 1, wanted.dtype, wanted.device, host);
    return element(vector, is_sum ? result : 0).data;
  };
  const std::array<Argument, 4> arguments{grads, options.scale, options.shards.weights,
                                          options.skipped_steps};
  measure_plan_.bind(measure_, {.arguments = arguments, .allocate = place});
  host.run(measure_plan_, options.stream);
  return measure_plan_.results() > 0;
}

void FusedStep::add_step_scalars(const StepOptions& options, bool has_measured, bool flattened) {
  const bool stochastic = options.precision.rounding == Rounding::Stochastic;
  StepScalars<Argument> scalars{
      .max_grad_norm = options.max_grad_norm ? Scalar(*options.max_grad_norm) : Scalar(),
      .scale = options.scale,
      .found_inf = options.found_inf,
      .grad_norm = options.grad_norm,
      .skipped = options.skipped,
      .skipped_steps = has_measured ? options.skipped_steps : Tensors(),
      .stochastic = stochastic,
      .seed = static_cast<int64_t>(options.precision.seed),
      .master_weights = options.precision.master_weights,
      .step = options.precision_state.step,
      .weights = finish_ ? options.shards.weights : Tensors(),
      .offsets = options.shards.offsets,
      .flattened = flattened};
  if (has_measured) {
    for (size_t k = 0; k < kSums; ++k) scalars.sums[k] = Scalar(element(sums_, k));
    if (options.skipped_steps) scalars.skipped_before = Scalar(element(skipped_before_, 0));
  }
  scalars.for_each([&](const char* /*name*/, const Argument& x) { arguments_.push_back(x); });
}

void FusedStep::add_norm_sums(const Tensors& params, Host& host) {
  // The sums are float64 if any parameter is.
  View wanted;
  try {
    for (size_t i = 0; i < params.size() && wanted.dtype != DType::Float64; ++i) {
      if (const View param = params[i]; param.present()) wanted = param;
    }
  } catch (const std::invalid_argument&) {
    wanted = {};  // the plan reads them next, and names the one at fault
  }
  const auto count = static_cast<int64_t>(params.size());
  const auto norms = static_cast<int64_t>(norm_lists_.size());
  if (wanted.present()) {
    const DType dtype = wanted.dtype == DType::Float64 ? DType::Float64 : DType::Float32;
    keep_vector(norm_sums_, count * norms, dtype, wanted.device, host);
  }
  for (int64_t k = 0; k < norms; ++k) {
    if (wanted.present()) norm_lists_[k] = norm_sums_.as_strided({count}, {1}, k * count);
    arguments_.emplace_back(wanted.present() ? elements_of(norm_lists_[k]) : Tensors());
  }
}

void FusedStep::operator()(std::span<const Argument> arguments, const StepOptions& options) {
  check(arguments, options.precision);
  const auto tensors = arguments.first(rule_.kernel.definition().tensors.size());
  const auto scalars = arguments.subspan(tensors.size());
  const Argument& params = tensors[0];
  const Argument& grads = tensors[1];
  Host plain;
  Host& host = options.host != nullptr ? *options.host : plain;

  // The first phase writes nothing of the caller's, so the device starts on it while the host
  // checks the rest.
  const bool has_measured = checks_gradients(options) && measure(grads, options, host);

  arguments_.assign(tensors.begin(), tensors.end());
  arguments_.emplace_back(options.precision_state.master);
  arguments_.emplace_back(options.precision_state.master_remainder);
  const size_t first_coded = arguments_.size();
  add_coded_lists(update_, options.precision_state.coded, arguments_);
  const std::span lists(arguments_);
  const Matrices matrices(rule_, lists.first(first_coded), lists.subspan(first_coded));
  arguments_.insert(arguments_.end(), scalars.begin(), scalars.end());
  add_step_scalars(options, has_measured, matrices.has_any());
  if (rule_.norms > 0) add_norm_sums(params.tensors(), host);
  const Call call{.arguments = arguments_, .groups = options.groups};
  update_plan_.bind(update_, call);
  if (finish_) finish_plan_.bind(*finish_, call);

  if (options.before_update) options.before_update();
  // Only now, so that a call that is refused and then made again meets the other processes once.
  const auto& all_reduce = options.shards.all_reduce;
  if (has_measured && all_reduce) all_reduce(sums_);
  host.run(update_plan_, options.stream);
  if (!finish_) return;
  if (all_reduce && norm_sums_.data() != nullptr) all_reduce(norm_sums_);
  if (options.before_finish) options.before_finish();
  host.run(finish_plan_, options.stream);
}

}  // namespace lanewise
