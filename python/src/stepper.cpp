// The fused step for PyTorch's optimizers. On short lists the host decides the step's time, so the
// walk over parameters, gradients and state is here rather than in Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "caller.h"
#include "lanewise/optim.h"
#include "module.h"

namespace lanewise {
namespace {

using namespace nb::literals;

bool is_none(const nb::object& tensor) { return tensor.is_none(); }

/// Finds parameters' state. A tensor's hash runs Python code, but state is mostly in their order.
class StateFinder {
 public:
  explicit StateFinder(nb::handle state) : state_(state.ptr()) { advance(); }

  /// Null if the parameter is not the next in order.
  PyObject* next_if(PyObject* param) {
    PyObject* const found = key_ == param ? value_ : nullptr;
    if (found != nullptr) advance();
    return found;
  }

  PyObject* look_up(PyObject* param) const { return PyDict_GetItem(state_, param); }

 private:
  void advance() {
    if (PyDict_Next(state_, &position_, &key_, &value_) == 0) key_ = nullptr;
  }

  PyObject* state_;
  Py_ssize_t position_ = 0;
  PyObject* key_ = nullptr;
  PyObject* value_ = nullptr;
};

class Stepper {
 public:
  Stepper(const Rule& rule, nb::handle tensor_type, nb::handle parameter_type)
      : step_(rule),
        lists_(rule.kernel.definition().tensors.size() + rule.scalar_states),
        tensor_type_(tensor_type),
        parameter_type_(parameter_type) {}

  /// Gathers the parameters that have gradients, with their state under each group's keys (None
  /// for state that it does not use). False if there is none, or one is not a plain tensor.
  bool collect(const nb::list& groups, const nb::dict& state, const nb::list& keys) {
    clear();
    StateFinder finder(state);
    for (size_t group = 0; group < groups.size(); ++group) {
      const size_t before = lists_[0].size();
      if (!collect_group(nb::list(groups[group]), finder, nb::tuple(keys[group]))) {
        clear();
        return false;
      }
      group_sizes_.push_back(lists_[0].size() - before);
    }
    return !std::ranges::all_of(lists_[0], is_none);
  }

  /// The same from explicit lists: the parameters, the gradients and each state.
  void load(std::vector<std::vector<nb::object>> lists, std::vector<size_t> group_sizes) {
    if (lists.size() != lists_.size()) throw ValueError("the rule takes another number of lists");
    lists_ = std::move(lists);
    group_sizes_ = std::move(group_sizes);
  }

  /// Steps what was gathered, and gives its parameters. Each hyperparameter has a value a group.
  nb::list run(const nb::list& hyperparameters, std::optional<double> max_grad_norm,
               nb::handle scale, nb::handle found_inf, nb::handle grad_norm, nb::handle skipped) {
    // No gradient may outlive the step here, whatever happens.
    const std::unique_ptr<Stepper, void (*)(Stepper*)> cleared(
        this, [](Stepper* self) { self->clear(); });
    Caller caller;
    std::vector<Argument> arguments;
    for (const std::vector<nb::object>& list : lists_) {
      const bool unused = !list.empty() && std::ranges::all_of(list, is_none);
      arguments.emplace_back(unused ? Tensors() : caller.tensors(list));
    }
    for (const nb::handle values : hyperparameters) arguments.push_back(caller.scalars(values));
    step_(arguments, {max_grad_norm,
                      caller.tensors(scale),
                      caller.tensors(found_inf),
                      caller.tensors(grad_norm),
                      caller.tensors(skipped),
                      group_sizes_,
                      {},
                      &caller});

    std::erase_if(lists_[0], is_none);
    auto params = nb::steal<nb::list>(PyList_New(static_cast<Py_ssize_t>(lists_[0].size())));
    for (Py_ssize_t i = 0; nb::object & param : lists_[0])
      PyList_SET_ITEM(params.ptr(), i++, param.release().ptr());
    return params;
  }

 private:
  bool is_plain(nb::handle tensor) const {
    return tensor.type().is(tensor_type_) || tensor.type().is(parameter_type_);
  }

  bool collect_group(const nb::list& params, StateFinder& finder, const nb::tuple& keys) {
    if (keys.size() + 2 != lists_.size())
      throw ValueError("the rule takes another number of states");
    for (const nb::handle param : params) {
      PyObject* own = finder.next_if(param.ptr());
      nb::object grad = nb::getattr(param, grad_name_);
      if (grad.is_none()) {  // a gap, so that the others keep their places
        for (std::vector<nb::object>& list : lists_) list.push_back(grad);
        continue;
      }
      if (own == nullptr) own = finder.look_up(param.ptr());
      if (own == nullptr || PyDict_Check(own) == 0 || !is_plain(param) || !is_plain(grad))
        return false;
      lists_[0].push_back(nb::borrow(param));
      lists_[1].push_back(std::move(grad));
      for (size_t list = 2; const nb::handle key : keys) {
        PyObject* const tensor = key.is_none() ? Py_None : PyDict_GetItem(own, key.ptr());
        if (!key.is_none() && (tensor == nullptr || !is_plain(tensor))) return false;
        lists_[list++].push_back(nb::borrow(tensor));
      }
    }
    return true;
  }

  void clear() {
    for (std::vector<nb::object>& list : lists_) list.clear();
    group_sizes_.clear();
  }

  FusedStep step_;
  std::vector<std::vector<nb::object>> lists_;
  std::vector<size_t> group_sizes_;
  nb::handle tensor_type_;
  nb::handle parameter_type_;
  nb::object grad_name_ = nb::steal(PyUnicode_InternFromString("grad"));
};

}  // namespace

void bind_stepper(nb::module_& module) {
  nb::class_<Rule>(module, "Rule")
      .def_prop_ro("tensor_states",
                   [](const Rule& rule) {
                     const std::vector<std::string>& names = rule.kernel.definition().tensors;
                     return std::vector(names.begin() + 2, names.end());
                   })
      .def_prop_ro("scalar_states", [](const Rule& rule) {
        const std::vector<std::string>& names = rule.kernel.definition().scalars;
        return std::vector(names.begin(),
                           names.begin() + static_cast<ptrdiff_t>(rule.scalar_states));
      });
  module.def("adam_rule", adam_rule);
  module.def("adamw_rule", adamw_rule);

  nb::class_<Stepper>(module, "Stepper")
      .def(nb::init<const Rule&, nb::handle, nb::handle>(), "rule"_a, "tensor_type"_a,
           "parameter_type"_a)
      .def("collect", &Stepper::collect, "groups"_a, "state"_a, "keys"_a)
      .def("load", &Stepper::load, "lists"_a, "group_sizes"_a)
      .def("run", &Stepper::run, "hyperparameters"_a, "max_grad_norm"_a.none(), "scale"_a.none(),
           "found_inf"_a.none(), "grad_norm"_a.none(), "skipped"_a.none());
}

}  // namespace lanewise
