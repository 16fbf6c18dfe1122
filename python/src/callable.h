// What built-in functions and Python's kernels share: a call's arguments are matched to parameters.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "core/text.h"
#include "objects.h"

namespace lanewise {

class Callable {
 public:
  struct Parameter {
    /// A null `fallback` makes it required.
    Parameter(std::string_view name, nb::object fallback);

    /// Interned, so that a call's keyword is nearly always this very object.
    nb::object keyword;
    nb::object fallback;
  };

  /// The first `positional` parameters may be given by place. Errors call them `first`, and the
  /// remaining ones `rest`.
  Callable(std::string name, std::vector<Parameter> parameters, size_t positional,
           std::string_view first, std::string_view rest);
  virtual ~Callable() = default;
  Callable(const Callable&) = delete;
  Callable& operator=(const Callable&) = delete;

  /// `objects` has one for each parameter. `self` is this object as Python knows it.
  virtual nb::object call(nb::handle self, std::span<const nb::handle> objects) const = 0;

  /// The interpreter calls this field directly, without making a tuple and a dict.
  const vectorcallfunc entry = enter;

 protected:
  const std::string& name() const { return name_; }
  std::string name_of(size_t place) const;

  template <class Error = TypeError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(text(name_, ": ", parts...));
  }

 private:
  /// A kernel adds out and skip_if to its own parameters.
  using Objects = std::array<nb::handle, kMaxParameters + 2>;

  static PyObject* enter(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords);
  /// `values` has the `given` positional arguments, and then one for each of the tuple `keywords`.
  Objects match(PyObject* const* values, size_t given, PyObject* keywords) const;
  size_t place_of(nb::handle keyword) const;

  std::string name_;
  std::vector<Parameter> parameters_;
  size_t positional_;
  std::string_view first_;
  std::string_view rest_;
};

}  // namespace lanewise
