#include "lanewise/kernel.h"

#include "lanewise/plan.h"
#include "plan/places.h"
#include "plan/planner.h"

namespace lanewise {
namespace {

struct Shelf {
  std::unique_ptr<Plan> plan;
  /// Those whose compiled code the plan may hold, by their serials.
  std::map<uint64_t, std::weak_ptr<Kernel::Cache>> kernels;
};

std::unique_ptr<Plan>& shelf_for(const Kernel& kernel) {
  thread_local std::array<Shelf, 64> shelves;
  const uint64_t serial = kernel.cache()->serial;
  Shelf& shelf = shelves[serial % shelves.size()];
  if (shelf.kernels.contains(serial)) return shelf.plan;
  // A new kernel is the occasion to let go of the dead ones.
  for (Shelf& each : shelves) {
    if (std::erase_if(each.kernels, [](const auto& entry) { return entry.second.expired(); }) > 0)
      each.plan.reset();
  }
  shelf.kernels.emplace(serial, kernel.cache());
  return shelf.plan;
}

}  // namespace

// Taken off the shelf, so that a call made while tracing gets a plan of its own.
KeptPlan::KeptPlan(const Kernel& kernel)
    : shelf_(shelf_for(kernel)), plan_(shelf_ ? std::move(shelf_) : std::make_unique<Plan>()) {}

KeptPlan::~KeptPlan() { shelf_ = std::move(plan_); }

Tensor Host::allocate(const View& wanted) {
  return Tensor::empty({wanted.shape, wanted.shape + wanted.rank}, wanted.dtype, wanted.device,
                       {wanted.strides, wanted.strides + wanted.rank});
}

void Host::run(Plan& plan, Stream stream) { plan.run(stream); }

const Results::Item& Results::only() const {
  if (size() == 0)
    throw TypeError(
        "a call gave no result (a View as out is not given back), but one was expected");
  if (size() != 1) throw TypeError(text("a call gave ", size(), " results, but one was expected"));
  return results_[0];
}

Results::operator Tensor() const {
  if (only().tensors.size() != 1) {
    throw TypeError(text("a call gave ", only().tensors.size(), " tensors, but one was expected"));
  }
  return only().tensors[0];
}

Results::operator Tensors() const {
  return only().is_list ? Tensors(only().tensors) : Tensors(only().tensors.at(0));
}

Kernel::Kernel(Definition definition) {
  if (skip_slot(definition) > kMaxParameters) {
    throw ValueError(text(definition.name, ": has ", skip_slot(definition),
                          " parameters, but the limit is ", kMaxParameters));
  }
  cache_ = std::make_shared<Cache>(std::move(definition));
}

const Definition& Kernel::definition() const { return cache_->definition; }

Results Kernel::operator()(std::initializer_list<Argument> arguments,
                           const Options& options) const {
  return (*this)(arguments, std::span(&options.out, options.out ? 1 : 0), options);
}

Results Kernel::operator()(std::span<const Argument> arguments, std::span<const Tensors> out,
                           const Options& options) const {
  Host plain;
  Host& host = options.host != nullptr ? *options.host : plain;
  std::vector<Results::Item> results;
  const auto allocate = [&](size_t result, size_t index, const View& wanted) {
    results.resize(result + 1);
    results[result].tensors.resize(index);
    return results[result].tensors.emplace_back(host.allocate(wanted)).data();
  };
  KeptPlan plan(*this);
  plan->bind(*this, {arguments, out, options.skip_if, {}, allocate});
  host.run(*plan, options.stream);
  const auto is_given = [](const Tensors& place) { return static_cast<bool>(place); };
  if (!out.empty() && std::ranges::all_of(out, is_given)) return Places::as_results(out);
  results.resize(plan->results());
  for (size_t k = 0; k < results.size(); ++k) results[k].is_list = plan->is_list(k);
  if (cache_->is_derived()) plan->state().complete_gradients(results);
  Places::add_to(results, out);
  return Results(std::move(results));
}

Kernel by_size(const Kernel& kernel) {
  Definition definition = kernel.definition();
  definition.by_size = true;
  return Kernel(std::move(definition));
}

}  // namespace lanewise
