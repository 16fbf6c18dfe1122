#include "launch.h"

#include "blocks.h"
#include "core/text.h"
#include "operands.h"

namespace lanewise {
namespace {

/// Serves the launches that prepare a call, whose parameters are not the kernel's.
class Preparer : public Host {
 public:
  explicit Preparer(Caller& caller) : caller_(caller) {}
  Tensor allocate(const View& wanted) override { return caller_.allocate(wanted); }
  void run(Plan& plan, Stream stream) override { caller_.Caller::run(plan, stream); }

 private:
  Caller& caller_;
};

}  // namespace

void KernelCaller::run(Plan& plan, Stream stream) {
  if (check_) check_();
  for (size_t k = 0; k < arguments_.size(); ++k) {
    if (plan.writes(k < first_scalar_ ? k : k + shift_)) mark_written(arguments_[k]);
  }
  Caller::run(plan, stream);
}

Argument lend_argument(Caller& caller, const Definition& kernel, size_t slot, nb::handle object) {
  const size_t tensors = kernel.tensors.size();
  const std::string& name = slot < tensors ? kernel.tensors[slot] : kernel.scalars[slot - tensors];
  try {
    if (slot >= tensors && is_sequence(object)) {
      for (const nb::handle item : object) {
        if (!item.is_none() && to_scalar(item)) return caller.scalars(object);
      }
    }
    return caller.argument(object);
  } catch (const TypeError& error) {
    throw TypeError(text(kernel.name, ": an entry of ", name, " ", error.what()));
  } catch (const ValueError& error) {
    throw ValueError(text(kernel.name, ": ", name, ": ", error.what()));
  }
}

std::vector<Argument> lend_arguments(Caller& caller, const Definition& kernel,
                                     std::span<const nb::handle> objects) {
  std::vector<Argument> arguments;
  arguments.reserve(objects.size());
  for (const nb::handle object : objects)
    arguments.push_back(lend_argument(caller, kernel, arguments.size(), object));
  return arguments;
}

nb::object launch(const Kernel& kernel, std::span<const nb::handle> given, nb::handle out,
                  nb::handle skip_if, Results* made, const PlaceCheck& check) {
  const Definition& definition = kernel.definition();
  std::vector<nb::object> objects;
  objects.reserve(given.size());
  for (const nb::handle object : given) objects.push_back(nb::borrow(object));
  unwrap_host_scalars(objects);
  KernelCaller caller(given, Caller::Gradients::Refused);
  std::vector<Operand> arguments;
  arguments.reserve(objects.size());
  std::vector<blocks::Input> in_blocks;
  for (const nb::handle object : objects) {
    const size_t slot = arguments.size();
    if (has_blocks(object)) {
      in_blocks.push_back(lend_blocks(caller, object, definition, slot));
      arguments.emplace_back();
      continue;
    }
    std::optional<Operand> quantized = lend_quantized(caller, object, definition, slot);
    arguments.push_back(quantized ? std::move(*quantized)
                                  : lend_argument(caller, definition, slot, object));
  }
  const bool several = PyTuple_Check(out.ptr()) && nb::len(out) > 0;
  std::vector<Operand> places;
  if (several) {
    for (const nb::handle place : out) places.push_back(lend_place(caller, place, definition));
  } else if (!out.is_none()) {
    places.push_back(lend_place(caller, out, definition));
  }
  caller.shift_scalars(definition.tensors.size(),
                       added_tensors(arguments, places) + in_blocks.size());
  if (check && !places.empty()) caller.before_run([&] { check(places); });

  Results own;
  Results& results = made != nullptr ? *made : own;
  results = with_body_errors([&] {
    const Options options = caller.options(nb::none(), skip_if);
    if (in_blocks.empty()) return run(kernel, arguments, places, options);
    Preparer preparer(caller);
    return blocks::run(kernel, in_blocks, std::move(arguments), places, options, &preparer);
  });
  if (out.is_none()) return caller.finish(results);
  caller.finish();
  if (results.size() == 0) return nb::borrow(out);
  nb::list all;
  for (size_t k = 0; k < places.size(); ++k) {
    all.append(places[k].values.tensors() ? nb::object(out[k]) : caller.wrap(results[k].only()));
  }
  return nb::tuple(all);
}

}  // namespace lanewise
