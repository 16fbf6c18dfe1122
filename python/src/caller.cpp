#include "caller.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>

#include "core/huge_pages.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "described.h"
#include "emit.h"
#include "mps.h"
#include "naming.h"
#include "plan/planner.h"
#include "profiler.h"

namespace lanewise {
namespace {

/// A copy that no other thread can change while the interpreter lock is released.
nb::object frozen(nb::handle sequence) { return nb::tuple(sequence); }

bool is_torch(nb::handle object) {
  static PyTypeObject* last = nullptr;
  if (Py_TYPE(object.ptr()) == last) return true;
  if (dlpack::exchange_of(Py_TYPE(object.ptr())) == nullptr) return false;
  if (!nb::cast<bool>(interop().attr("is_torch")(object))) return false;
  last = Py_TYPE(object.ptr());
  return true;
}

/// Only once one of its tensors has been seen.
nb::handle torch() {
  static PyObject* module = nullptr;
  if (module == nullptr) module = nb::module_::import_("torch").release().ptr();
  return module;
}

bool is_grad_enabled() {
  static const nb::handle function = nb::getattr(torch(), "is_grad_enabled").release();
  return function().is(Py_True);
}

bool has_requires_grad(nb::handle tensor) {
  static const nb::handle attribute = PyUnicode_InternFromString("requires_grad");
  return nb::getattr(tensor, attribute).is(Py_True);
}

bool is_in_forward_mode() {
  static const nb::handle level = PyUnicode_InternFromString("_current_level");
  static const nb::handle forward = nb::getattr(torch().attr("autograd"), "forward_ad").release();
  return nb::cast<int>(nb::getattr(forward, level)) >= 0;
}

/// A compiler's stand-in, or a DTensor.
bool is_wrapper(nb::handle object) {
  return TorchReader::get().impl_of(object.ptr()) == nullptr && is_torch(object) &&
         call_python(interop().attr("is_fake_or_sharded"), object).is(Py_True);
}

/// A trace of real tensors would hold a result's allocation, but not the launch that fills it.
/// Python is asked only while this thread has one of the dispatch keys that tracers set.
void refuse_tracers() {
  using IsSet = bool (*)(uint16_t);
  static IsSet is_set = nullptr;
  static std::optional<std::array<uint16_t, 3>> keys;
  if (!keys) {
    const nb::object found = interop().attr("tracer_keys")();
    is_set = std::bit_cast<IsSet>(nb::cast<uintptr_t>(found[0]));
    keys = nb::cast<std::array<uint16_t, 3>>(found[1]);
  }
  if (is_set == nullptr || std::ranges::any_of(*keys, is_set)) {
    const nb::object tracer = interop().attr("active_tracer")();
    if (tracer.is_none()) return;
    throw TypeError("is being traced by " + nb::cast<std::string>(tracer) +
                    ", which cannot see a launch; torch.compile and torch.export can see kernels, "
                    "reductions and element-wise functions, but not norm, quantize or bitcast");
  }
}

/// Whether it is one of the arguments, or an entry of one.
bool is_among(nb::handle object, std::span<const nb::object> arguments) {
  const auto is_it = [&](nb::handle entry) { return entry.is(object); };
  return std::ranges::any_of(arguments, [&](const nb::object& argument) {
    return is_sequence(argument) ? std::any_of(argument.begin(), argument.end(), is_it)
                                 : is_it(argument);
  });
}

/// Each keyword and each layer of Python is a good part of a small call's time.
nb::object torch_empty(const View& elements, nb::handle model, const View& of_model) {
  static const nb::handle empty_like = nb::getattr(torch(), "empty_like").release();
  static std::array<nb::handle, kDTypeCount> dtypes;
  const WholeBytes bytes(elements);
  const View wanted = bytes.view();
  const bool same_layout = !is_nibble(of_model.dtype) &&
                           std::ranges::equal(shape_of(wanted), shape_of(of_model)) &&
                           std::ranges::equal(strides_of(wanted), strides_of(of_model));
  if (same_layout && elements.dtype == of_model.dtype) return empty_like(model);
  nb::handle& dtype = dtypes[static_cast<int>(elements.dtype)];
  if (!dtype.is_valid()) dtype = interop().attr("torch_dtype")(name(elements.dtype)).release();
  if (same_layout) return empty_like(model, nb::arg("dtype") = dtype);
  return model.attr("new_empty_strided")(to_tuple(shape_of(wanted)), to_tuple(strides_of(wanted)),
                                         nb::arg("dtype") = dtype);
}

}  // namespace

/// A gradient that PyTorch knows to be zero has no memory, so it can only be read.
View Caller::zeros_for(nb::handle object) {
  if (is_among(object, written_)) throw ValueError("has no memory");
  const nb::object zeros = call_python(interop().attr("zeros_in_memory"), object);
  View view = other_view(lists_.emplace_front(List{this, zeros, nullptr, 0}).kept);
  view.writable = false;
  return view;
}

View Caller::other_view(nb::handle object) {
  if (object.is_none()) return {};
  View view;
  if (const dlpack::Exchange* exchange = dlpack::exchange_of(Py_TYPE(object.ptr()))) {
    if (is_torch(object)) refuse_tracers();
    exchange_type_ = Py_TYPE(object.ptr());
    exchange_ = exchange;
    if (!reader_.read(reader_.impl_of(object.ptr()), view)) {
      if (is_torch(object) && object.attr("_is_zerotensor")().is(Py_True)) return zeros_for(object);
      view = describe(*exchange, object);
      if (mps::is_metal(view.device)) {
        view = imported_.emplace_front(mps::borrow(*exchange, object)).view();
      } else if (is_nibble(view.dtype)) {  // whose shape is not PyTorch's
        view = imported_.emplace_front(owning(view, object)).view();
      } else {
        reader_.learn(object, view);
      }
    }
  } else if (nb::isinstance<Described>(object)) {
    return nb::cast<const Described&>(object).view();
  } else {
    view = imported_.emplace_front(to_tensor(object)).view();
    // A view of such an array is of a packed copy.
    if (is_nibble(view.dtype) && is_numpy(object) && is_among(object, written_)) {
      throw ValueError(
          "is a NumPy array of float4_e2m1fn, which is not packed, so it cannot be written; use "
          "lanewise.empty");
    }
  }
  if (!first_.is_valid()) first_ = object;
  if (object.is(first_)) first_view_ = view;
  return view;
}

inline View Caller::view(nb::handle object) {
  if (gradients_ == Gradients::Refused && needs_gradient(object)) {
    throw ValueError("requires grad, but this call has no derivative; detach it, or use no_grad");
  }
  View found;
  const bool is_read = exchange_ != nullptr && reader_.read(reader_.impl_of(object.ptr()), found);
  if (!is_read) return other_view(object);
  if (object.is(first_)) first_view_ = found;  // read again after a trace, it may have changed
  return found;
}

bool Caller::needs_gradient(nb::handle object) {
  const TorchReader::Impl* const impl = TorchReader::get().impl_of(object.ptr());
  if (impl != nullptr ? impl->autograd == nullptr : !is_torch(object)) return false;
  if (has_requires_grad(object) && is_grad_enabled()) return true;
  // Forward mode ignores both of those.
  return is_in_forward_mode() && interop().attr("has_tangent")(object).is(Py_True);
}

bool Caller::requires_grad(nb::handle object) {
  const TorchReader::Impl* const impl = TorchReader::get().impl_of(object.ptr());
  return (impl != nullptr ? impl->autograd != nullptr : is_torch(object)) &&
         has_requires_grad(object);
}

bool Caller::is_in_reverse_mode_alone() {
  static const nb::handle transforms =
      nb::getattr(torch().attr("_C"), "_are_functorch_transforms_active").release();
  return is_grad_enabled() && !is_in_forward_mode() && transforms().is(Py_False);
}

std::optional<Device> Caller::plain_device(nb::handle object) {
  const TorchReader& reader = TorchReader::get();
  View view;
  return reader.read(reader.impl_of(object.ptr()), view) ? std::optional(view.device)
                                                         : std::nullopt;
}

bool Caller::needs_pytorch(nb::handle argument) {
  if (!is_sequence(argument)) return needs_gradient(argument) || is_wrapper(argument);
  // One look at the modes serves a whole list of parameters.
  bool is_recorded = true;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(argument.ptr()); ++i) {
    const nb::object item = nb::borrow(PySequence_Fast_GET_ITEM(argument.ptr(), i));
    if (i == 0 && is_torch(item)) is_recorded = is_grad_enabled() || is_in_forward_mode();
    if ((is_recorded && needs_gradient(item)) || is_wrapper(item)) return true;
  }
  return false;
}

Tensors Caller::lend(nb::object kept, PyObject* const* items, size_t size, bool is_list) {
  List& list = lists_.emplace_front(List{this, std::move(kept), items, size});
  if (!is_list) list.items = reinterpret_cast<PyObject* const*>(&list.kept);
  const auto fetch = [](const void* context, size_t index) {
    const List& from = *static_cast<const List*>(context);
    return from.caller->view(from.items[index]);
  };
  return {&list, fetch, size, is_list};
}

Tensors Caller::tensors(nb::handle object) {
  if (object.is_none()) return {};
  if (!is_sequence(object)) return lend(nb::borrow(object), nullptr, 1, false);
  const nb::object tuple = frozen(object);
  return lend(tuple, PySequence_Fast_ITEMS(tuple.ptr()), nb::len(tuple), true);
}

Tensors Caller::tensors(std::span<const nb::object> list) {
  return lend({}, reinterpret_cast<PyObject* const*>(list.data()), list.size(), true);
}

Tensors Caller::written(nb::handle object) {
  if (!object.is_none()) mark_written(object);
  return tensors(object);
}

Argument Caller::scalars(nb::handle sequence) {
  const nb::handle tuple = lists_.emplace_front(List{this, frozen(sequence), nullptr, 0}).kept;
  std::vector<Scalar>& list = scalars_.emplace_front();
  for (const nb::handle item : tuple) {
    const std::optional<Scalar> number = to_scalar(item);
    list.push_back(number ? *number : Scalar(view(item)));
    // This view is not read again after a trace, which may give the tensor other memory.
    if (!number && is_torch(item)) lend(item.attr("untyped_storage")(), nullptr, 0, false);
  }
  return list;
}

Argument Caller::argument(nb::handle object) {
  if (Py_TYPE(object.ptr()) == exchange_type_) return tensors(object);
  if (const std::optional<Scalar> number = to_scalar(object)) return *number;
  const bool has_numbers = is_sequence(object) && nb::len(object) > 0 &&
                           !nb::object(object[0]).is_none() &&
                           to_scalar(nb::object(object[0])).has_value();
  return has_numbers ? scalars(object) : tensors(object);
}

Argument Caller::argument(nb::handle object, std::string_view operation,
                          std::string_view parameter) {
  return naming([&] { return argument(object); }, operation, ": ", parameter, ": ");
}

Options Caller::options(nb::handle out, nb::handle skip_if) {
  out_ = out.is_none() ? nb::handle() : out;
  return {written(out), tensors(skip_if), {}, this};
}

Tensor Caller::allocate(const View& wanted) {
  nb::object made;
  View placed = wanted;
  if (first_.is_valid() && is_torch(first_)) {
    made = torch_empty(wanted, first_, first_view_);
    if (View found; reader_.read(reader_.impl_of(made.ptr()), found)) {
      placed.data = found.data;
    } else if (mps::is_metal(wanted.device)) {
      return mps::borrow(*dlpack::exchange_of(Py_TYPE(first_.ptr())), made);
    } else {
      placed.data = describe(*dlpack::exchange_of(Py_TYPE(first_.ptr())), made).data;
    }
    if (wanted.device.is_host())
      prefer_huge_pages(placed.data, byte_end(*count_of(shape_of(wanted)), wanted.dtype));
  } else if (first_.is_valid() && is_numpy(first_) && !is_nibble(wanted.dtype)) {
    made = call_python(interop().attr("numpy_empty"), to_tuple(shape_of(wanted)),
                       to_tuple(strides_of(wanted)), name(wanted.dtype));
    placed.data = to_tensor(made).data();
  } else {
    return Host::allocate(wanted);
  }
  return owning(placed, made);
}

Stream Caller::stream(Device device, Stream otherwise) const {
  if (device.is_host() || exchange_ == nullptr) return otherwise;
  return dlpack::current_stream(*exchange_, device);
}

void Caller::run(Plan& plan, Stream stream) {
  constexpr int64_t kLongWork = 1 << 14;
  if (is_emitting()) return collect_sources(plan);
  std::optional<ProfiledRange> range;
  if (exchange_ != nullptr && is_profiling()) range.emplace(plan.state().arguments().kernel().name);
  if (exchange_ != nullptr && mps::is_metal(plan.device())) return mps::run(plan);
  stream = this->stream(plan.device(), stream);
  if (keeps_lock || plan.elements() < kLongWork) return plan.run(stream);
  const OthersMayRun others_may_run;
  plan.run(stream);
}

nb::object Caller::wrap(const Tensor& tensor) const {
  if (!tensor.view().present()) return nb::none();
  if (const nb::handle made = owner_of(tensor); made.is_valid()) return nb::borrow(made);
  nb::object own = nb::cast(tensor, nb::rv_policy::copy);
  if (!first_.is_valid() || nb::isinstance<Tensor>(first_)) return own;
  return call_python(interop().attr("to_library_of"), first_, own);
}

nb::object Caller::wrap(const Results::Item& result) const {
  if (!result.is_list) return wrap(result.tensors.at(0));
  nb::list list;
  for (const Tensor& tensor : result.tensors) list.append(wrap(tensor));
  return list;
}

std::vector<nb::object> Caller::finish_each(const Results& results) {
  finish();
  std::vector<nb::object> each;
  for (const Results::Item& result : results.items()) each.push_back(wrap(result));
  return each;
}

nb::object Caller::finish(const Results& results) {
  static const nb::handle mark = nb::getattr(interop(), "mark_written").release();
  if (exchange_ != nullptr && !is_emitting()) {
    for (const nb::handle object : written_) {
      const TorchReader::Impl* const impl = reader_.impl_of(object.ptr());
      impl != nullptr ? TorchReader::raise_version(impl) : void(call_python(mark, object));
    }
  }
  if (out_.is_valid()) return nb::borrow(out_);
  if (results.size() <= 1) return results.size() == 0 ? nb::none() : wrap(results.only());
  nb::list all;
  for (const Results::Item& result : results.items()) all.append(wrap(result));
  return nb::tuple(all);
}

}  // namespace lanewise
