#include "lanewise/step.h"

#include <array>

#include "core/shape.h"
#include "core/text.h"
#include "formats/precision.h"
#include "ops/checks.h"
#include "ops/squares.h"

namespace lanewise {
namespace {

constexpr size_t kGrads = 1;

/// The arguments that the step adds to a rule's.
constexpr std::array kAddedTensors{"master", "master_remainder"};
struct Extras {
  static constexpr std::array kNames{"max_grad_norm",  "scale",      "found_inf", "grad_norm",
                                     "skipped",        "stochastic", "seed",      "step",
                                     "master_weights", "weights",    "offsets",   "small_sum",
                                     "middle_sum",     "large_sum"};
  Value max_grad_norm, scale, found_inf, grad_norm, skipped;
  Value stochastic, seed, step, master_weights, weight, offset;
  SquareSums sums;
  /// One for each of the rule's norms.
  std::span<const Value> norm_sums;

  static Extras from(std::span<const Value> v) {
    return {v[0],
            v[1],
            v[2],
            v[3],
            v[4],
            v[5],
            v[6],
            v[7],
            v[8],
            v[9],
            v[10],
            {v[11], v[12], v[13]},
            v.subspan(kNames.size())};
  }
};

Value unscaled(Value grad, Value scale) {
  expect_trainable(grad);
  return scale.present() ? grad * (1 / scale) : grad;
}

/// The second phase: everything that is decided once for the whole step. Gives the gradient to use.
Value settle(Value grad, const Extras& extras) {
  grad = unscaled(grad, extras.scale);
  Value skip = extras.found_inf.present() ? extras.found_inf != 0 : Value(false);
  if (extras.sums[0].present()) {
    const Value norm = root_of(extras.sums);
    skip = skip | !all_finite(extras.sums);
    if (extras.grad_norm.present()) assign(extras.grad_norm, norm);
    if (extras.max_grad_norm.present()) {
      require(extras.max_grad_norm > 0, extras.max_grad_norm, "must be positive");
      grad = grad * clip_factor(extras.max_grad_norm, norm);
    }
  }
  if (extras.skipped.present()) assign(extras.skipped, skip);
  skip_if(skip);
  return grad;
}

/// One trace of a pass over the parameters.
class Update {
 public:
  Update(const Rule& rule, std::span<const Value> arguments)
      : rule_(rule),
        own_(rule.kernel.definition()),
        tensors_(arguments.first(own_.tensors.size())),
        scalars_(arguments.subspan(tensors_.size() + kAddedTensors.size(), own_.scalars.size())),
        extras_(Extras::from(
            arguments.subspan(tensors_.size() + kAddedTensors.size() + scalars_.size()))),
        master_(tensors_[0], arguments[tensors_.size()], arguments[tensors_.size() + 1],
                static_cast<bool>(extras_.master_weights)) {
    expect_trainable(tensors_[0]);
    values_.assign(tensors_.begin(), tensors_.end());
    values_.insert(values_.end(), scalars_.begin(), scalars_.end());
    values_[0] = master_.read();
    values_[kGrads] = settle(values_[kGrads], extras_);
  }

  void run() {
    const std::vector<Value> updated = own_.body(values_);
    const size_t states = tensors_.size() - 2;
    expect_count(updated, 1 + states + rule_.scalar_states + rule_.norms);
    if (rule_.norms == 0) write_parameter(updated[0]);
    auto next = updated.begin() + 1;
    for (size_t k = 1; k <= states; ++k) write(tensors_[kGrads + k], *next++, k);
    for (const Value& state : scalars_.first(rule_.scalar_states)) {
      const Value value = *next++;
      if (state.present() && state.strength() != Value::Strength::Number) assign(state, value);
    }
    for (const Value& total : extras_.norm_sums) {
      Value x = cast(*next++, accumulator());
      if (extras_.weight.present()) x = x * extras_.weight;
      assign(total, sum(x * x, Over::Tensor));
    }
    if (extras_.step.present()) assign(extras_.step, extras_.step + 1);
  }

  void finish() {
    for (const Value& total : extras_.norm_sums) values_.push_back(sqrt(total));
    const std::vector<Value> updated = rule_.finish(values_);
    expect_count(updated, 1);
    write_parameter(updated[0]);
  }

 private:
  void expect_count(const std::vector<Value>& updated, size_t wanted) const {
    if (updated.size() == wanted) return;
    throw ValueError(text(own_.name, ": gives ", updated.size(), " values, but a rule gives ",
                          wanted, ": the parameter, and then each state"));
  }

  Value step_count() const {
    for (size_t k = 0; k < rule_.scalar_states; ++k) {
      if (own_.scalars[k] == "step") return scalars_[k];
    }
    return extras_.step;
  }

  void write(Value target, Value value, size_t output) const {
    if (!target.present()) return;
    const int computed_bytes = std::max(size_of(value.dtype()), 4);
    if (extras_.stochastic && is_float(target.dtype()) &&
        size_of(target.dtype()) < computed_bytes) {
      value = cast(value, target.dtype(), Rounding::Stochastic, false,
                   rounding_noise(extras_.seed, step_count(), output, extras_.offset));
    }
    assign(target, value);
  }

  void write_parameter(Value value) const {
    master_.present() ? master_.write(value) : write(tensors_[0], value, 0);
  }

  const Rule& rule_;
  const Definition& own_;
  std::span<const Value> tensors_;
  std::span<const Value> scalars_;
  Extras extras_;
  MasterWeight master_;
  /// What the rule sees.
  std::vector<Value> values_;
};

Kernel update_kernel(const Rule& rule, void (Update::*pass)()) {
  Definition update = rule.kernel.definition();
  if (update.tensors.size() <= kGrads || rule.scalar_states > update.scalars.size()) {
    throw ValueError(
        text(update.name, ": a rule takes the parameters, the gradients and its state"));
  }
  if ((rule.norms > 0) != static_cast<bool>(rule.finish)) {
    throw ValueError(text(update.name, ": a rule has both norms and finish, or neither"));
  }
  update.tensors.insert(update.tensors.end(), kAddedTensors.begin(), kAddedTensors.end());
  update.scalars.insert(update.scalars.end(), Extras::kNames.begin(), Extras::kNames.end());
  update.scalars.insert(update.scalars.end(), rule.norms, "norm_sums");
  update.broadcasts = false;
  update.gaps_in = kGrads;
  update.body = [rule, pass](std::span<const Value> arguments) {
    (Update(rule, arguments).*pass)();
    return std::vector<Value>();
  };
  return Kernel(std::move(update));
}

Kernel measure_kernel(const Definition& rule) {
  return Kernel({rule.name,
                 {rule.tensors.size() > kGrads ? rule.tensors[kGrads] : ""},
                 {"scale", "weights"},
                 spread<3>([](Value grad, Value scale, Value weight) {
                   grad = unscaled(grad, scale);
                   return sum_squares(weight.present() ? grad * weight : grad, Over::All);
                 }),
                 true,
                 0});
}

/// Makes `vector` anew, unless it is as wanted.
void keep_vector(Tensor& vector, int64_t size, DType dtype, Device device, Host& host) {
  const int64_t stride = 1;
  if (vector.data() == nullptr || vector.size() != size || vector.dtype() != dtype ||
      vector.device() != device) {
    vector = host.allocate({nullptr, &size, &stride, 1, dtype, true, device});
  }
}

}  // namespace

FusedStep::FusedStep(const Rule& rule)
    : measure_(measure_kernel(rule.kernel.definition())),
      update_(update_kernel(rule, &Update::run)),
      norm_lists_(rule.norms) {
  if (rule.norms > 0) finish_ = update_kernel(rule, &Update::finish);
}

bool FusedStep::measure(const Argument& grads, const StepOptions& options, Host& host) {
  if (grads.size() == 0) return false;
  const auto place = [this, &host](size_t result, size_t /*index*/, const View& wanted) {
    keep_vector(sums_, std::tuple_size_v<SquareSums>, wanted.dtype, wanted.device, host);
    return element(sums_, result).data;
  };
  const std::array<Argument, 3> arguments{grads, options.scale, options.shards.weights};
  measure_plan_.bind(measure_, {.arguments = arguments, .allocate = place});
  host.run(measure_plan_, options.stream);
  return measure_plan_.results() > 0;
}

void FusedStep::add_norm_arguments(const Tensors& params, Host& host) {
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
  const Definition& update = update_.definition();
  const size_t tensors = update.tensors.size() - kAddedTensors.size();
  const size_t scalars = update.scalars.size() - Extras::kNames.size() - norm_lists_.size();
  if (arguments.size() != tensors + scalars) {
    throw TypeError(
        text(update.name, ": takes ", tensors + scalars, " arguments, but got ", arguments.size()));
  }
  const Precision& precision = options.precision;
  const bool stochastic = precision.rounding == Rounding::Stochastic;
  if (!stochastic && precision.rounding != Rounding::NearestEven) {
    throw ValueError(text(update.name, ": rounding is ", name(precision.rounding),
                          ", but must be nearest_even or stochastic"));
  }
  Host plain;
  Host& host = options.host != nullptr ? *options.host : plain;
  // The first phase writes nothing of the caller's, so the device starts on it while the host
  // checks the rest.
  const bool measures =
      (options.max_grad_norm || options.scale) && measure(arguments[kGrads], options, host);

  const auto& [master, master_remainder, step] = options.precision_state;
  const auto& [all_reduce, weights, offsets] = options.shards;
  const auto first_scalar = arguments.begin() + static_cast<ptrdiff_t>(tensors);
  arguments_.assign(arguments.begin(), first_scalar);
  arguments_.insert(arguments_.end(), {master, master_remainder});
  arguments_.insert(arguments_.end(), first_scalar, arguments.end());
  arguments_.insert(
      arguments_.end(),
      {options.max_grad_norm ? Scalar(*options.max_grad_norm) : Scalar(), options.scale,
       options.found_inf, options.grad_norm, options.skipped, stochastic,
       static_cast<int64_t>(precision.seed), step, precision.master_weights,
       finish_ ? weights : Tensors(), stochastic ? offsets : Tensors()});
  for (size_t k = 0; k < std::tuple_size_v<SquareSums>; ++k) {
    arguments_.emplace_back(measures ? Scalar(element(sums_, k)) : Scalar());
  }
  if (finish_) add_norm_arguments(arguments[0].tensors(), host);
  const Call call{.arguments = arguments_, .groups = options.groups};
  update_plan_.bind(update_, call);
  if (finish_) finish_plan_.bind(*finish_, call);

  // Only now, so that a call that is refused and then made again meets the other processes once.
  if (measures && all_reduce) all_reduce(sums_);
  host.run(update_plan_, options.stream);
  if (!finish_) return;
  if (all_reduce && norm_sums_.data() != nullptr) all_reduce(norm_sums_);
  host.run(finish_plan_, options.stream);
}

}  // namespace lanewise
