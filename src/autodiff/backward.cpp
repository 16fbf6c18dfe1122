// A backward pass from C++, where no framework has kept anything of the forward's.
#include "lanewise/backward.h"

#include <algorithm>

#include "autodiff/derived.h"
#include "core/nibbles.h"
#include "core/shape.h"

namespace lanewise {
namespace {

Tensors layouts_of(const Plan::State& forward) {
  const auto fetch = [](const void* plan, size_t item) {
    View view = static_cast<const Plan::State*>(plan)->leader(item);
    view.device = static_cast<const Plan::State*>(plan)->arguments().device();
    return view;
  };
  return {&forward, fetch, forward.arguments().items(), forward.arguments().is_list()};
}

/// The elements of a vector, as a list of scalars.
Tensors entries_of(const Tensors& vector, size_t count) {
  const auto fetch = [](const void* whole, size_t item) {
    View view = (*static_cast<const Tensors*>(whole))[0];
    if (is_nibble(view.dtype)) throw TypeError("is packed, but needs an address for each tensor");
    view.data = static_cast<std::byte*>(view.data) +
                static_cast<int64_t>(item) * view.strides[0] * size_of(view.dtype);
    view.rank = 0;
    return view;
  };
  return {&vector, fetch, count, true};
}

/// The planner would broadcast a gradient that is too small, which here is surely a mistake.
void check_gradient(const Plan::State& forward, size_t result, const Tensors& gradient) {
  const Arguments& arguments = forward.arguments();
  const Slot& made = arguments[arguments.first_result() + static_cast<int>(result)];
  if (gradient.size() != made.size() || gradient.is_list() != forward.is_list(result)) {
    arguments.fail<ValueError>(
        "gradients[", result, "] must be ",
        forward.is_list(result) ? text("a list of ", made.size()) : "one tensor",
        ", as its result is");
  }
  for (size_t i = 0; i < made.size(); ++i) {
    const View view = gradient[i];
    if (!view.present() || std::ranges::equal(shape_of(view), shape_of(made[i].view))) continue;
    arguments.fail<ValueError>(
        "gradients[", result, "]", gradient.is_list() ? text("[", i, "]") : "", " has shape ",
        shape_of(view), ", but its result has shape ", shape_of(made[i].view));
  }
}

}  // namespace

Results backward(const Kernel& kernel, std::span<const Argument> arguments,
                 std::span<const Tensors> gradients, std::span<const std::string_view> wanted,
                 const Options& options) {
  Plan::State forward;
  forward.outline(kernel, {.arguments = arguments});
  const Arguments& given = forward.arguments();
  if (options.out || options.skip_if)
    given.fail<ValueError>("a backward pass takes no out and no skip_if");
  if (gradients.size() != forward.results()) {
    given.fail<ValueError>("got ", gradients.size(), " gradients, but has ", forward.results(),
                           " results");
  }
  std::vector<bool> is_wanted(arguments.size());
  std::vector<int> parameters;
  for (const std::string_view name : wanted) {
    int parameter = 0;
    while (std::cmp_less(parameter, arguments.size()) && given.name(parameter) != name) ++parameter;
    if (std::cmp_equal(parameter, arguments.size()))
      given.fail<ValueError>("has no parameter named ", name);
    is_wanted[parameters.emplace_back(parameter)] = true;
  }
  const Kernel derived = backward_of(kernel, gradients.size(), is_wanted);

  const std::span tensors = arguments.first(kernel.definition().tensors.size());
  std::vector<Argument> passed(tensors.begin(), tensors.end());
  passed.emplace_back(needs_of(derived, is_wanted, forward).layout ? layouts_of(forward)
                                                                   : Tensors());
  for (size_t k = 0; k < gradients.size(); ++k) {
    const Tensors& gradient = gradients[k];
    if (gradient) check_gradient(forward, k, gradient);
    const bool is_vector = gradient && forward.is_vector(k) && gradient[0].present();
    passed.emplace_back(is_vector ? entries_of(gradient, given.items()) : gradient);
  }
  passed.insert(passed.end(), arguments.begin() + std::ssize(tensors), arguments.end());

  const Results results = derived(passed, {}, options);
  std::vector<Results::Item> ordered;
  for (const int parameter : parameters) {
    ordered.push_back(
        results[std::count(is_wanted.begin(), is_wanted.begin() + parameter, true)].only());
  }
  return Results(std::move(ordered));
}

}  // namespace lanewise
