#include "operands.h"

#include <algorithm>

#include "core/text.h"

namespace lanewise {
namespace {

std::string_view name_of(const Definition& kernel, size_t slot) {
  if (slot < kernel.tensors.size()) return kernel.tensors[slot];
  slot -= kernel.tensors.size();
  if (slot < kernel.scalars.size()) return kernel.scalars[slot];
  return "out";
}

struct Placement {
  Device device;
  int rank;
};

/// Nothing for what is no tensor, or is one that the call will refuse by name.
std::optional<Placement> placement_of(nb::handle object) {
  if (PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr())) return {};
  const TorchReader& reader = TorchReader::get();
  if (View view; reader.read(reader.impl_of(object.ptr()), view)) {
    return Placement{view.device, view.rank};
  }
  try {
    if (const dlpack::Exchange* exchange = dlpack::exchange_of(Py_TYPE(object.ptr()))) {
      const View view = describe(*exchange, object);
      return Placement{view.device, view.rank};
    }
    if (is_numpy(object)) return Placement{Device(), nb::cast<int>(object.attr("ndim"))};
    if (!nb::isinstance<Tensor>(object)) return {};
    const View view = nb::cast<const Tensor&>(object).view();
    return Placement{view.device, view.rank};
  } catch (const std::invalid_argument&) {
    return {};
  }
}

bool is_host_scalar(nb::handle object) {
  const std::optional<Placement> found = placement_of(object);
  return found && found->rank == 0 && found->device.is_host() && !Caller::needs_gradient(object);
}

bool is_elsewhere(nb::handle object) {
  if (is_sequence(object)) return nb::len(object) > 0 && is_elsewhere(nb::object(object[0]));
  const PythonQuantized* quantized = as_quantized(object);
  const std::optional<Placement> found =
      placement_of(quantized ? nb::handle(quantized->codes) : object);
  return found && !found->device.is_host();
}

/// The codes of a Quantized or of a list of them, whose quantizations go to `into`; or null.
nb::object codes_of(nb::handle object, const Definition& kernel, size_t slot,
                    std::vector<Quantization>& into) {
  const auto take = [&](nb::handle item) {
    const PythonQuantized* quantized = as_quantized(item);
    if (quantized == nullptr || !quantized->quantization) {
      throw TypeError(text(kernel.name, ": ", name_of(kernel, slot), "[", into.size(), "] is a ",
                           quantized ? "traced value" : nb::inst_name(item).c_str(),
                           ", but must be a Quantized tensor like the first of its list"));
    }
    into.push_back(*quantized->quantization);
    return quantized->codes;
  };
  if (!has_codes(object)) return {};
  if (!is_sequence(object)) return take(object);
  nb::list codes;
  for (const nb::handle item : object) codes.append(take(item));
  return codes;
}

}  // namespace

const PythonQuantized* as_quantized(nb::handle object) {
  static const PyObject* const type = nb::type<PythonQuantized>().ptr();
  const bool is_one = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())) == type;
  return is_one && nb::inst_ready(object) ? nb::inst_ptr<PythonQuantized>(object) : nullptr;
}

bool has_codes(nb::handle object) {
  const bool is_list = is_sequence(object) && PySequence_Fast_GET_SIZE(object.ptr()) > 0;
  return as_quantized(is_list ? PySequence_Fast_GET_ITEM(object.ptr(), 0) : object) != nullptr;
}

std::optional<Operand> lend_quantized(Caller& caller, nb::handle object, const Definition& kernel,
                                      size_t slot) {
  std::vector<Quantization> quantizations;
  const nb::object codes = codes_of(object, kernel, slot, quantizations);
  if (!codes.is_valid()) return {};
  return Operand(caller.tensors(codes), std::move(quantizations));
}

Operand lend_place(Caller& caller, nb::handle out, const Definition& kernel) {
  if (out.is_none()) return {};
  std::vector<Quantization> quantizations;
  const nb::object codes = codes_of(out, kernel, kMaxParameters, quantizations);
  return {caller.written(codes.is_valid() ? nb::handle(codes) : out), std::move(quantizations)};
}

void unwrap_host_scalars(std::span<nb::object> objects) {
  if (objects.size() < 2 || std::ranges::none_of(objects, is_host_scalar) ||
      std::ranges::none_of(objects, is_elsewhere)) {
    return;
  }
  for (nb::object& object : objects) {
    if (!is_host_scalar(object)) continue;
    if (nb::isinstance<Tensor>(object)) object = object.attr("numpy")();
    object = object.attr("item")();
  }
}

}  // namespace lanewise
