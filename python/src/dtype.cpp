// The table of dtypes, as Python sees it.
#include "dtype.h"

#include <nanobind/stl/string_view.h>

#include <array>

#include "module.h"
#include "naming.h"

namespace lanewise {

nb::object dtype_object(DType dtype) {
  static std::array<nb::handle, kDTypeCount> made;
  nb::handle& known = made.at(static_cast<size_t>(dtype));
  if (!known.is_valid()) {
    known = nb::module_::import_("lanewise._dtype").attr("DTypeName")(name(dtype)).release();
  }
  return nb::borrow(known);
}

void bind_dtype(nb::module_& module) {
  nb::list names;
  for (const detail::DTypeFacts& facts : detail::kDTypes) names.append(facts.name);
  module.attr("DTYPES") = nb::tuple(names);
  module.def(
      "checked_dtype",
      [](nb::handle dtype, std::string_view opening) {
        return name(naming([&] { return to_dtype(dtype); }, opening));
      },
      "A dtype's name. The error for an unknown one starts with `opening`.");
}

}  // namespace lanewise
