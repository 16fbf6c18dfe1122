// The call path of a kernel written in Python. lanewise.Kernel adds what happens only once.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "autograd.h"
#include "blocks.h"
#include "callable.h"
#include "core/text.h"
#include "lanewise/step.h"
#include "launch.h"
#include "module.h"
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

/// Bools and None stay Python's own, so that the body can branch on them.
nb::object for_body(Value value) {
  if (!value.present()) return nb::none();
  if (value.dtype() == DType::Bool && value.strength() == Value::Strength::Number) {
    if (const std::optional<int64_t> truth = value.constant()) return nb::bool_(*truth != 0);
  }
  return nb::cast(value);
}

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
               const std::vector<std::string>& scalars, const nb::dict& defaults, bool by_size)
      : Callable(name, parameters_of(tensors, scalars, defaults), tensors.size(), "tensors",
                 "scalars"),
        kernel_({.name = name,
                 .tensors = tensors,
                 .scalars = scalars,
                 .body = [this](auto values) { return run_body(values); },
                 .by_size = by_size}),
        parameters_(tensors.size() + scalars.size()) {}

  nb::object call(nb::handle self, std::span<const nb::handle> objects) const override {
    const KernelCall call{kernel_, objects.first(parameters_), objects[parameters_],
                          objects[parameters_ + 1]};
    if (!is_traced(call.arguments)) {
      std::optional<nb::object> result = turn_to_pytorch(self, call);
      Results made;
      const auto check = [this](std::span<const Operand> places) {
        if (blocks_) blocks_->check_places(places, kernel_.definition().name);
      };
      if (!result) result = launch(kernel_, call.arguments, call.out, call.skip_if, &made, check);
      return blocks_ && !blocks_->empty() ? blocks_->assemble(*result, made) : std::move(*result);
    }
    if (!call.out.is_none() || !call.skip_if.is_none()) {
      fail("takes no out= or skip_if= inside a kernel");
    }
    if (kernel_.definition().by_size)
      fail("matches by size, which it cannot do inside another kernel; share a plain function");
    nb::list values;
    for (const nb::handle argument : call.arguments) values.append(for_body(to_value(argument)));
    return self.attr("_run_body")(values);
  }

  const Kernel& kernel() const { return kernel_; }

  /// The kernel as an optimizer's rule, which must not outlive it.
  Rule rule(size_t scalar_states) const {
    Definition definition = kernel_.definition();
    definition.body = [this](std::span<const Value> values) {
      return with_body_errors([&] { return run_body(values); });
    };
    return {Kernel(std::move(definition)), scalar_states};
  }

 private:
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
    if (returned.is_none()) returned = nb::tuple();
    std::vector<Value> results;
    BlockResults blocks;
    const bool several = PyTuple_Check(returned.ptr());
    for (const nb::handle item : several ? nb::tuple(returned) : nb::make_tuple(returned)) {
      if (blocks.take(item, results)) continue;
      if (!nb::isinstance<Value>(item) && (item.is_none() || !to_scalar(item))) {
        fail("the body must return a value, a tuple of values or nothing, but returned a ",
             nb::inst_name(item).c_str(), several ? " in its tuple" : "");
      }
      results.push_back(to_value(item));
    }
    if (blocks_ && blocks != *blocks_)
      fail("the body must return the same kinds of Blocks for all arguments; make two kernels");
    if (!blocks_) blocks_ = std::move(blocks);
    return results;
  }

  Kernel kernel_;
  size_t parameters_;
  /// From the first trace. The interpreter lock guards it.
  mutable std::optional<BlockResults> blocks_;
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

void refuse_outside_body(std::string_view function) {
  if (!in_python_body()) throw TypeError(text(function, ": works only inside a @lanewise.kernel"));
}

const Kernel& kernel_of(nb::handle object) {
  return nb::cast<const PythonKernel&>(object).kernel();
}

void refuse_out(std::string_view operation, nb::handle out) {
  if (!out.is_none()) throw TypeError(text(operation, ": takes no out= inside a kernel"));
}

void bind_kernel(nb::module_& module) {
  using Names = const std::vector<std::string>&;
  nb::class_<PythonKernel, Callable>(module, "Kernel")
      .def(nb::init<const std::string&, Names, Names, const nb::dict&, bool>(), "name"_a,
           "tensors"_a, "scalars"_a, "defaults"_a, "by_size"_a = false)
      .def("_rule", &PythonKernel::rule, "scalar_states"_a, nb::keep_alive<0, 1>());
}

}  // namespace lanewise
