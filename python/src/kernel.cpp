// The call path of a kernel written in Python. lanewise.Kernel adds what happens only once.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <memory>
#include <utility>

#include "autograd.h"
#include "callable.h"
#include "caller.h"
#include "core/text.h"
#include "lanewise/step.h"
#include "module.h"
#include "operands.h"
#include "trace/recording.h"
#include "tracing.h"

namespace lanewise {
namespace {

using namespace nb::literals;

thread_local int running_bodies = 0;

struct RunningBody {
  RunningBody() { ++running_bodies; }
  ~RunningBody() { --running_bodies; }
  RunningBody(const RunningBody&) = delete;
  RunningBody& operator=(const RunningBody&) = delete;
};

/// A body's TypeError, in the form that the planner looks for when it guesses an empty list's
/// dtype.
struct BodyTypeError : TypeError {
  std::exception_ptr original = std::current_exception();
  BodyTypeError() : TypeError("a kernel's body raised a TypeError") {}
};

/// Bools and None stay Python's own, so that the body can branch on them.
nb::object for_body(Value value) {
  if (!value.present()) return nb::none();
  if (value.dtype() == DType::Bool && value.strength() == Value::Strength::Number) {
    if (const std::optional<int64_t> truth = value.constant()) return nb::bool_(*truth != 0);
  }
  return nb::cast(value);
}

/// Tells autograd of the parameters that the body assigns to.
class KernelCaller : public Caller {
 public:
  explicit KernelCaller(std::span<const nb::handle> arguments) : arguments_(arguments) {}

  /// Scales that vary by channel come between a plan's tensors and its scalars.
  void shift_scalars(size_t first_scalar, size_t shift) {
    first_scalar_ = first_scalar;
    shift_ = shift;
  }

  void run(Plan& plan, Stream stream) override {
    for (size_t k = 0; k < arguments_.size(); ++k) {
      if (plan.writes(k < first_scalar_ ? k : k + shift_)) mark_written(arguments_[k]);
    }
    Caller::run(plan, stream);
  }

 private:
  std::span<const nb::handle> arguments_;
  size_t first_scalar_ = 0;
  size_t shift_ = 0;
};

/// The body's parameters, and then out and skip_if.
std::vector<Callable::Parameter> parameters_of(const std::vector<std::string>& tensors,
                                               const std::vector<std::string>& scalars,
                                               const nb::dict& defaults) {
  std::vector<Callable::Parameter> all;
  for (const auto& names : {tensors, scalars}) {
    for (const std::string& name : names) {
      const nb::str key(name.c_str());
      all.emplace_back(name, defaults.contains(key) ? nb::object(defaults[key]) : nb::object());
    }
  }
  all.emplace_back("out", nb::none());
  all.emplace_back("skip_if", nb::none());
  return all;
}

class PythonKernel : public Callable {
 public:
  PythonKernel(const std::string& name, const std::vector<std::string>& tensors,
               const std::vector<std::string>& scalars, const nb::dict& defaults)
      : Callable(name, parameters_of(tensors, scalars, defaults), tensors.size(), "tensors",
                 "scalars"),
        kernel_({name, tensors, scalars, [this](auto values) { return trace(values); }}),
        parameters_(tensors.size() + scalars.size()) {}

  nb::object call(nb::handle self, std::span<const nb::handle> objects) const override {
    const KernelCall call{kernel_, objects.first(parameters_), objects[parameters_],
                          objects[parameters_ + 1]};
    if (!is_traced(call.arguments)) {
      if (std::optional<nb::object> result = turn_to_pytorch(self, call)) return *result;
      return launch(call.arguments, call.out, call.skip_if);
    }
    if (!call.out.is_none() || !call.skip_if.is_none()) {
      fail("takes no out= or skip_if= inside a kernel");
    }
    nb::list values;
    for (const nb::handle argument : call.arguments) values.append(for_body(to_value(argument)));
    return self.attr("_run_body")(values);
  }

  /// A call on tensors that PyTorch does not see.
  nb::object call_natively(const std::vector<nb::handle>& arguments, nb::handle out,
                           nb::handle skip_if) const {
    return launch(arguments, out, skip_if);
  }

  /// The kernel as an optimizer's rule, which must not outlive it.
  Rule rule(size_t scalar_states) const {
    Definition definition = kernel_.definition();
    definition.body = [this](std::span<const Value> values) {
      try {
        return run_body(values);
      } catch (const BodyTypeError& error) {
        std::rethrow_exception(error.original);
      }
    };
    return {Kernel(std::move(definition)), scalar_states};
  }

  /// The graph of the first call with these types, which is traced now if there was none.
  std::shared_ptr<Recording> recording(const std::vector<ArgumentType>& types,
                                       nb::handle accumulator,
                                       const std::vector<std::string>& labels) const {
    const Recording::Key key(types, to_dtype(accumulator));
    if (!recordings_.contains(key)) {
      Trace own(kernel_.definition().name, types, key.accumulator,
                [&](int slot) { return labels.at(slot); });
      std::vector<Value> arguments;
      while (arguments.size() < parameters_) {
        arguments.push_back(own.argument(static_cast<int>(arguments.size())));
      }
      try {
        trace(arguments);
      } catch (const BodyTypeError& error) {
        std::rethrow_exception(error.original);
      }
    }
    return recordings_.at(key);
  }

 private:
  /// Keeps the graph: run again for a derivative, the body might read globals that have changed.
  std::vector<Value> trace(std::span<const Value> arguments) const {
    const Id skip = Trace::current().skip;
    std::vector<Value> results = run_body(arguments);
    for (int slot = 0; const Value& argument : arguments) {
      if (argument.parameter() != slot++) return results;  // part of another kernel's graph
    }
    auto made = std::make_shared<Recording>(arguments, results);
    made->may_skip = Trace::current().skip != skip;
    recordings_.emplace(made->key, made);
    return results;
  }

  std::vector<Value> run_body(std::span<const Value> arguments) const {
    const RunningBody running;
    nb::list values;
    for (const Value& argument : arguments) values.append(for_body(argument));
    nb::object returned;
    try {
      returned = call_python(nb::find(this).attr("_run_body"), values);
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_TypeError)) throw BodyTypeError();
      throw;
    }
    if (returned.is_none()) return {};
    std::vector<Value> results;
    const bool several = PyTuple_Check(returned.ptr());
    for (const nb::handle item : several ? nb::tuple(returned) : nb::make_tuple(returned)) {
      if (!nb::isinstance<Value>(item) && (item.is_none() || !to_scalar(item))) {
        fail("the body must return a value, a tuple of values or nothing, but returned a ",
             nb::inst_name(item).c_str(), several ? " in its tuple" : "");
      }
      results.push_back(to_value(item));
    }
    return results;
  }

  Argument lend(Caller& caller, size_t slot, nb::handle object) const {
    const auto is_number = [](nb::handle item) { return !item.is_none() && to_scalar(item); };
    try {
      if (slot >= kernel_.definition().tensors.size() && is_sequence(object)) {
        for (const nb::handle item : object) {
          if (is_number(item)) return caller.scalars(object);
        }
      }
      return caller.argument(object);
    } catch (const TypeError& error) {
      fail("an entry of ", name_of(slot), " ", error.what());
    } catch (const ValueError& error) {
      fail<ValueError>(name_of(slot), ": ", error.what());
    }
  }

  nb::object launch(std::span<const nb::handle> given, nb::handle out, nb::handle skip_if) const {
    const Definition& definition = kernel_.definition();
    std::vector<nb::object> objects;
    objects.reserve(given.size());
    for (const nb::handle object : given) objects.push_back(nb::borrow(object));
    unwrap_host_scalars(objects);
    KernelCaller caller(given);
    std::vector<Operand> arguments;
    arguments.reserve(objects.size());
    for (const nb::handle object : objects) {
      std::optional<Operand> quantized =
          lend_quantized(caller, object, definition, arguments.size());
      arguments.push_back(quantized ? std::move(*quantized)
                                    : lend(caller, arguments.size(), object));
    }
    // A tuple has a place for each result, where None gets new tensors.
    const bool several = PyTuple_Check(out.ptr()) && nb::len(out) > 0;
    std::vector<Operand> places;
    if (several) {
      for (const nb::handle place : out) places.push_back(lend_place(caller, place, definition));
    } else if (!out.is_none()) {
      places.push_back(lend_place(caller, out, definition));
    }
    caller.shift_scalars(definition.tensors.size(), added_tensors(arguments, places));

    Results results;
    try {
      results = run(kernel_, arguments, places, caller.options(nb::none(), skip_if));
    } catch (const BodyTypeError& error) {
      std::rethrow_exception(error.original);
    }
    if (out.is_none()) return caller.finish(results);
    caller.finish();
    if (results.size() == 0) return nb::borrow(out);
    nb::list all;
    for (size_t k = 0; k < places.size(); ++k) {
      all.append(places[k].values.tensors() ? nb::object(out[k]) : caller.wrap(results[k].only()));
    }
    return nb::tuple(all);
  }

  Kernel kernel_;
  size_t parameters_;
  // The interpreter lock guards it.
  mutable std::map<Recording::Key, std::shared_ptr<Recording>> recordings_;
};

}  // namespace

bool in_python_body() { return running_bodies > 0; }

bool is_traced(std::span<const nb::handle> arguments) {
  static const nb::handle value_type = nb::type<Value>();
  const auto is_value = [](nb::handle object) { return object.type().is(value_type); };
  const auto is_number = [](nb::handle object) { return to_scalar(object).has_value(); };
  return std::ranges::any_of(arguments, is_value) ||
         (in_python_body() && std::ranges::all_of(arguments, is_number));
}

void refuse_out(std::string_view operation, nb::handle out) {
  if (!out.is_none()) throw TypeError(text(operation, ": takes no out= inside a kernel"));
}

void bind_kernel(nb::module_& module) {
  using Names = const std::vector<std::string>&;
  nb::class_<PythonKernel, Callable>(module, "Kernel")
      .def(nb::init<const std::string&, Names, Names, const nb::dict&>(), "name"_a, "tensors"_a,
           "scalars"_a, "defaults"_a)
      .def("_rule", &PythonKernel::rule, "scalar_states"_a, nb::keep_alive<0, 1>())
      .def("_native", &PythonKernel::call_natively, "arguments"_a, "out"_a.none(),
           "skip_if"_a.none())
      .def("_recording", &PythonKernel::recording, "types"_a, "accumulator"_a, "labels"_a);
}

}  // namespace lanewise
