#include "launch.h"

#include "core/text.h"
#include "operands.h"

namespace lanewise {

void KernelCaller::run(Plan& plan, Stream stream) {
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
                  nb::handle skip_if) {
  const Definition& definition = kernel.definition();
  std::vector<nb::object> objects;
  objects.reserve(given.size());
  for (const nb::handle object : given) objects.push_back(nb::borrow(object));
  unwrap_host_scalars(objects);
  KernelCaller caller(given, Caller::Gradients::Refused);
  std::vector<Operand> arguments;
  arguments.reserve(objects.size());
  for (const nb::handle object : objects) {
    const size_t slot = arguments.size();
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
  caller.shift_scalars(definition.tensors.size(), added_tensors(arguments, places));

  const Results results = with_body_errors(
      [&] { return run(kernel, arguments, places, caller.options(nb::none(), skip_if)); });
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
