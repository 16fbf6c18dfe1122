#include "callable.h"

#include <algorithm>
#include <utility>

#include "module.h"

namespace lanewise {

Callable::Parameter::Parameter(std::string_view name, nb::object fallback)
    : keyword(nb::steal(PyUnicode_InternFromString(std::string(name).c_str()))),
      fallback(std::move(fallback)) {}

Callable::Callable(std::string name, std::vector<Parameter> parameters, size_t positional,
                   std::string_view first, std::string_view rest)
    : name_(std::move(name)),
      parameters_(std::move(parameters)),
      positional_(positional),
      first_(first),
      rest_(rest) {}

std::string Callable::name_of(size_t place) const {
  return nb::str(parameters_[place].keyword).c_str();
}

size_t Callable::place_of(nb::handle keyword) const {
  const auto find = [&](auto is_it) {
    return std::ranges::find_if(parameters_, is_it, &Parameter::keyword);
  };
  auto found = find([&](nb::handle own) { return own.is(keyword); });
  if (found == parameters_.end()) found = find([&](nb::handle own) { return own.equal(keyword); });
  if (found == parameters_.end()) fail("has no parameter named ", nb::str(keyword).c_str());
  return found - parameters_.begin();
}

Callable::Objects Callable::match(PyObject* const* values, size_t given, PyObject* keywords) const {
  Objects objects;
  if (given > positional_) {
    fail("takes ", positional_, " ", first_, ", but got ", given, "; ", rest_, " go by keyword");
  }
  std::copy_n(values, given, objects.begin());
  for (Py_ssize_t k = 0; keywords != nullptr && k < PyTuple_GET_SIZE(keywords); ++k) {
    const size_t place = place_of(PyTuple_GET_ITEM(keywords, k));
    if (objects[place].is_valid()) fail(name_of(place), " is given twice");
    objects[place] = values[given + k];
  }
  for (size_t place = given; place < parameters_.size(); ++place) {
    if (!objects[place].is_valid()) objects[place] = parameters_[place].fallback;
    if (!objects[place].is_valid()) fail(name_of(place), " is missing");
  }
  return objects;
}

PyObject* Callable::enter(PyObject* self, PyObject* const* values, size_t count,
                          PyObject* keywords) {
  try {
    const Callable& callable = *nb::inst_ptr<Callable>(self);
    const Objects objects = callable.match(values, PyVectorcall_NARGS(count), keywords);
    return callable.call(self, objects).release().ptr();
  } catch (const std::exception&) {
    // nanobind turns an exception into Python's only as it leaves one of its own functions.
    const auto rethrow = [thrown = std::current_exception()] { std::rethrow_exception(thrown); };
    return PyObject_CallNoArgs(nb::cpp_function(rethrow).ptr());
  }
}

void bind_callable(nb::module_& module) {
  const auto as_type = [](nb::handle type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); };
  nb::class_<Callable> base(module, "Operation");
  base.def("_call", [](const Callable& self, const nb::tuple& positional, const nb::dict& named) {
    return nb::steal(PyVectorcall_Call(nb::find(self).ptr(), positional.ptr(), named.ptr()));
  });
  // Subclasses inherit the place of `entry` within an instance.
  struct Sample : Callable {
    Sample() : Callable("", {}, 0, "", "") {}
    nb::object call(nb::handle self, std::span<const nb::handle> /*objects*/) const override {
      return nb::borrow(self);
    }
  };
  const auto distance = [](const void* from, const void* to) {
    return static_cast<const char*>(to) - static_cast<const char*>(from);
  };
  const Sample sample;
  const nb::object instance = nb::inst_alloc(base);
  as_type(base)->tp_vectorcall_offset =
      distance(instance.ptr(), nb::inst_ptr<Callable>(instance)) + distance(&sample, &sample.entry);

  // torch.compile can read only a __call__ that is written in Python, but its frame would add a
  // fifth to a small call. So the method stays in the class, and the interpreter's slots skip it.
  module.def("shorten_calls", [=](const nb::type_object& type) {
    as_type(type)->tp_call = PyVectorcall_Call;
    as_type(type)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  });
}

}  // namespace lanewise
