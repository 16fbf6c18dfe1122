// A call as a node of PyTorch's autograd. The engine derives the gradients; this only keeps what
// they need. It is C++ since each line of Python is a good part of a small call's time.
#include <nanobind/stl/string.h>

#include <unordered_map>

#include "autodiff/derived.h"
#include "described.h"
#include "formula.h"
#include "launch.h"

namespace lanewise {
namespace {

/// What a call leaves for its backward pass. PyTorch keeps the tensors, and this all the rest.
class Record {
 public:
  /// Notes which entries require a gradient.
  Record(const Formula& forward, std::span<const nb::handle> arguments, nb::handle trace)
      : formula_(forward), trace_(trace), wanted_(arguments.size()) {
    size_t gradients = 0;
    for (size_t slot = 0; slot < arguments.size(); ++slot) {
      for (size_t entry = 0; PyObject* const object : entries_of(arguments[slot])) {
        if (Caller::requires_grad(object)) {
          wanted_[slot] = true;
          inputs_.push_back({gradients, entry});
          tensors_.push_back(nb::borrow(object));
        }
        ++entry;
      }
      gradients += wanted_[slot] ? 1 : 0;
    }
  }

  /// When the call has been checked, and before it writes anything.
  void keep(const Plan::State& plan, std::span<const nb::handle> arguments) {
    const Arguments& given = plan.arguments();
    for (size_t k = 0; k < plan.results(); ++k) {
      const size_t count = given[given.first_result() + static_cast<int>(k)].size();
      results_.push_back({plan.is_list(k), plan.is_vector(k), count});
      if (given.items() == 0 && !plan.is_list(k))
        given.fail<ValueError>("a reduction of empty lists is not differentiable");
    }
    first_scalar_ = given.kernel().tensors.size();
    const bool has_layout = formula_.kernel.cache()->is_derived();
    formula_.kernel = backward_of(formula_.kernel, plan.results(), wanted_);
    const Needs needs = needs_of(formula_.kernel, wanted_, plan);
    const auto keep_parameters = [&](size_t first, size_t end) {
      for (size_t slot = first; slot < end; ++slot)
        keep_parameter(plan, static_cast<int>(slot), arguments[slot], needs.values[slot]);
    };
    keep_parameters(0, first_scalar_);
    if (!has_layout) keep_layout(plan, needs.layout);
    keep_parameters(std::exchange(first_scalar_, parameters_.size()), arguments.size());
  }

  /// Gives the results as the node's own.
  static std::vector<nb::object> attach(Record record, std::vector<nb::object> results);

  // The two methods of the torch.autograd.Function.

  nb::object forward(nb::handle self, nb::handle context) {
    static const nb::handle save_for_backward = PyUnicode_InternFromString("save_for_backward");
    static const nb::handle set_materialize_grads =
        PyUnicode_InternFromString("set_materialize_grads");
    static const nb::handle record = PyUnicode_InternFromString("record");
    call(nb::getattr(context, save_for_backward), std::exchange(saved_, {}));
    nb::getattr(context, set_materialize_grads)(false);
    nb::setattr(context, record, self);
    return tuple_of(std::exchange(tensors_, {}));
  }

  nb::object backward(nb::handle context, const nb::args& incoming) const {
    static const nb::handle saved_tensors = PyUnicode_InternFromString("saved_tensors");
    const nb::object saved = nb::getattr(context, saved_tensors);
    std::vector<nb::object> arguments;
    size_t next_saved = 0;
    for (const auto& [is_list, entries] : parameters_) {
      std::vector<nb::object> restored = entries;
      for (nb::object& entry : restored) {
        if (!entry.is_valid()) entry = saved[next_saved++];
      }
      arguments.push_back(is_list ? tuple_of(restored) : restored[0]);
    }
    const std::vector<nb::object> seeds = seeds_from(incoming);
    std::vector<nb::object> gradients(inputs_.size() + 1, nb::none());
    if (std::ranges::all_of(seeds, &nb::handle::is_none)) return tuple_of(gradients);
    arguments.insert(arguments.begin() + static_cast<ptrdiff_t>(first_scalar_), seeds.begin(),
                     seeds.end());

    const std::vector<nb::object> results =
        run_in_any_mode(formula_, std::vector<nb::handle>(arguments.begin(), arguments.end()));
    for (size_t k = 0; k < inputs_.size(); ++k) {
      gradients[k + 1] = nb::borrow(entries_of(results[inputs_[k].result])[inputs_[k].entry]);
    }
    return tuple_of(gradients);
  }

 private:
  struct Parameter {
    bool is_list;
    /// Null for the next of the saved tensors.
    std::vector<nb::object> entries{};
  };
  struct Result {
    bool is_list;
    bool is_vector;
    size_t count;
  };
  /// Where the gradient of one of the node's inputs is among the backward kernel's results.
  struct Input {
    size_t result;
    size_t entry;
  };

  static nb::object tuple_of(std::span<const nb::object> objects) {
    auto tuple = nb::steal(PyTuple_New(std::ssize(objects)));
    for (Py_ssize_t i = 0; const nb::object& each : objects)
      PyTuple_SET_ITEM(tuple.ptr(), i++, each.inc_ref().ptr());
    return tuple;
  }

  static nb::object call(nb::handle function, std::span<const nb::object> arguments) {
    auto result = nb::steal(or_halt([&] {
      return PyObject_Vectorcall(function.ptr(),
                                 reinterpret_cast<PyObject* const*>(arguments.data()),
                                 arguments.size(), nullptr);
    }));
    if (!result.is_valid()) throw nb::python_error();
    return result;
  }

  nb::object save(nb::object tensor) {
    saved_.push_back(std::move(tensor));
    return {};
  }

  // A compiler's sizes are symbols, so in a trace only a tensor can keep a shape.
  void keep_parameter(const Plan::State& plan, int slot, nb::handle argument, bool is_read) {
    const Arguments& given = plan.arguments();
    std::vector<nb::object>& entries =
        parameters_.emplace_back(Parameter{is_sequence(argument)}).entries;
    for (const nb::handle object : entries_of(argument)) {
      const View view = given[slot][entries.size()].view;
      if (!view.present() || nb::isinstance<Described>(object)) {
        entries.push_back(nb::borrow(object));
      } else if (!is_read) {
        entries.push_back(trace_.is_none() ? nb::cast(Described::of(view, given.device()))
                                           : save(trace_.attr("without_values")(object)));
      } else {
        entries.push_back(save(plan.uses()[slot].is_written
                                   ? autograd_module("calls").attr("snapshot")(object)
                                   : nb::borrow(object)));
      }
    }
  }

  /// Noise follows the forward's memory order, whatever a hook does to the saved tensors.
  void keep_layout(const Plan::State& plan, bool is_needed) {
    const Arguments& given = plan.arguments();
    std::vector<nb::object>& entries =
        parameters_.emplace_back(Parameter{is_needed && given.is_list()}).entries;
    if (!is_needed) return entries.push_back(nb::none());
    for (size_t item = 0; item < given.items(); ++item) {
      entries.push_back(trace_.is_none()
                            ? nb::cast(Described::of(plan.leader(item), given.device()))
                            : save(trace_.attr("layout")(item)));
    }
  }

  /// The backward kernel's argument for each result: None if it was not used.
  std::vector<nb::object> seeds_from(const nb::args& incoming) const {
    std::vector<nb::object> seeds;
    for (size_t next = 0; const auto& [is_list, is_vector, count] : results_) {
      std::vector<nb::object> entries;
      while (entries.size() < count) {
        nb::object& gradient = entries.emplace_back(incoming[next++]);
        if (!gradient.is_none() && !Caller::plain_device(gradient))
          gradient = autograd_module("calls").attr("as_dense")(gradient);
      }
      seeds.push_back(std::ranges::all_of(entries, &nb::handle::is_none) ? nb::none()
                      : is_list                                          ? tuple_of(entries)
                      : is_vector ? entries[0].attr("unbind")()
                                  : entries[0]);
    }
    return seeds;
  }

  /// The forward kernel at first, and from `keep` on the backward one.
  Formula formula_;
  /// Only during the forward call.
  nb::handle trace_;
  std::vector<bool> wanted_;
  /// The backward kernel's, but for the incoming gradients, which go before `first_scalar_`.
  std::vector<Parameter> parameters_;
  size_t first_scalar_ = 0;
  std::vector<Result> results_;
  std::vector<Input> inputs_;
  /// On their way to PyTorch: first the node's inputs and then its results; and the tensors to
  /// save.
  std::vector<nb::object> tensors_;
  std::vector<nb::object> saved_;
};

/// Each name has a Function of its own, so that a profile or an anomaly shows it.
nb::handle apply_for(const std::string& name) {
  static auto& functions = *new std::unordered_map<std::string, nb::handle>;
  const auto known = functions.find(name);
  if (known != functions.end()) return known->second;
  const nb::handle made = autograd_module("calls").attr("make_apply")(name).release();
  return functions[name] = made;
}

std::vector<nb::object> Record::attach(Record record, std::vector<nb::object> results) {
  std::vector<nb::object> outputs;
  for (const nb::handle result : results) {
    for (PyObject* const tensor : entries_of(result)) outputs.push_back(nb::borrow(tensor));
  }
  if (outputs.empty()) return results;
  constexpr std::string_view kSuffix = "_backward";
  const std::string& name = record.formula_.kernel.definition().name;
  const nb::handle apply = apply_for(name.substr(0, name.size() - kSuffix.size()));
  std::vector<nb::object> inputs = std::exchange(record.tensors_, std::move(outputs));
  inputs.insert(inputs.begin(), nb::cast(std::move(record)));
  const nb::object made = call(apply, inputs);
  for (size_t next = 0; nb::object & result : results) {
    if (!is_sequence(result)) result = made[next++];
    for (size_t i = 0; is_sequence(result) && i < nb::len(result); ++i) result[i] = made[next++];
  }
  return results;
}

class Recorder : public KernelCaller {
 public:
  Recorder(Record& record, std::span<const nb::handle> arguments)
      : KernelCaller(arguments, Gradients::Ignored), record_(record), arguments_(arguments) {}

  void run(Plan& plan, Stream stream) override {
    record_.keep(plan.state(), arguments_);
    KernelCaller::run(plan, stream);
  }

 private:
  Record& record_;
  std::span<const nb::handle> arguments_;
};

}  // namespace

std::vector<nb::object> record(const Formula& formula, std::span<const nb::handle> given,
                               nb::handle skip_if, nb::handle trace) {
  // Tuples, which neither a body nor another thread can change.
  std::vector<nb::object> frozen;
  for (const nb::handle each : given)
    frozen.push_back(is_sequence(each) ? nb::tuple(each) : nb::borrow(each));
  const std::vector<nb::handle> arguments(frozen.begin(), frozen.end());
  Record record(formula, arguments, trace);
  std::vector<nb::object> results;
  if (trace.is_none()) {
    Recorder caller(record, arguments);
    const std::vector<Argument> lent =
        lend_arguments(caller, formula.kernel.definition(), arguments);
    results = caller.finish_each(with_body_errors(
        [&] { return formula.kernel(lent, {}, caller.options(nb::none(), skip_if)); }));
  } else {
    record.keep(nb::cast<Plan&>(trace.attr("outline")).state(), arguments);
    for (const nb::handle result : trace.attr("launch")()) results.push_back(nb::borrow(result));
  }
  return Record::attach(std::move(record), std::move(results));
}

void bind_node(nb::module_& module) {
  const nb::class_<Record> opaque(module, "Record");
  module.def("forward", [](nb::handle context, nb::handle record, const nb::args& /*inputs*/) {
    return nb::cast<Record&>(record).forward(record, context);
  });
  module.def("backward", [](nb::handle context, const nb::args& incoming) {
    static const nb::handle record = PyUnicode_InternFromString("record");
    return nb::cast<const Record&>(nb::getattr(context, record)).backward(context, incoming);
  });
}

}  // namespace lanewise
