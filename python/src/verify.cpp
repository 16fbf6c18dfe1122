// The verifier, for the lanewise command and for tests.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "lanewise/catalogue.h"
#include "module.h"
#include "objects.h"
#include "tools/catalogue/jobs.h"

namespace lanewise {
namespace {

using namespace nb::literals;
using verify::Report;

/// Also lets Ctrl-C end the work.
verify::Progress calling(nb::handle progress) {
  return [=](uint64_t done, uint64_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!progress.is_none()) call_python(progress, done, total);
  };
}

/// The reports, and whether Ctrl-C cut them short.
std::pair<std::vector<Report>, bool> run_cases(std::string pattern, nb::handle device, bool native,
                                               bool quick, std::optional<double> fraction,
                                               std::optional<uint64_t> samples, uint64_t seed,
                                               std::optional<size_t> memory_limit, int threads,
                                               nb::handle progress) {
  const verify::Selection selection{std::move(pattern), to_device(device), native};
  verify::Options options = quick ? verify::quick() : verify::Options();
  options.fraction = fraction.value_or(options.fraction);
  options.samples = samples.value_or(options.samples);
  options.seed = seed;
  options.memory_limit = memory_limit.value_or(options.memory_limit);
  options.threads = threads;
  options.progress = calling(progress);
  std::vector<Report> reports;
  try {
    const OthersMayRun others_may_run;
    verify::run_cases_into(selection, options, reports);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_KeyboardInterrupt)) throw;
    return {std::move(reports), true};
  }
  return {std::move(reports), false};
}

nb::bytes oracle_cast(const nb::bytes& inputs, nb::handle from, nb::handle to,
                      std::string_view rounding, bool saturate) {
  const verify::Cast cast{to_dtype(from), to_dtype(to), parse_rounding(rounding), saturate};
  const size_t count = inputs.size() / size_of(cast.from);
  std::vector<char> results(count * size_of(cast.to));
  verify::oracle::cast_array(cast, inputs.data(), results.data(), count);
  return nb::bytes(results.data(), results.size());
}

}  // namespace

void bind_verify(nb::module_& module) {
  nb::class_<Report>(module, "Report")
      .def_ro("name", &Report::name)
      .def_prop_ro("checked", &Report::checked)
      .def_prop_ro("passed", &Report::passed);
  module.def("run_cases", run_cases, "pattern"_a, "device"_a, nb::kw_only(), "native"_a, "quick"_a,
             "fraction"_a.none(), "samples"_a.none(), "seed"_a, "memory_limit"_a.none(),
             "threads"_a, "progress"_a.none());
  module.def(
      "case_names",
      [](std::string pattern, nb::handle device, bool native) {
        return verify::case_names({std::move(pattern), to_device(device), native});
      },
      "pattern"_a, "device"_a, "native"_a);
  module.def(
      "reports_as_table", [](const std::vector<Report>& all) { return verify::to_table(all); },
      "reports"_a);
  module.def(
      "reports_as_json", [](const std::vector<Report>& all) { return verify::to_json(all); },
      "reports"_a);
  module.def(
      "regenerate_digests",
      [](std::string_view pattern, nb::handle progress) {
        const OthersMayRun others_may_run;
        return verify::regenerate_digests(pattern, 0, calling(progress));
      },
      "pattern"_a, "progress"_a.none());
  module.def(
      "regenerate_pinned",
      [](std::string_view pattern, nb::handle progress) {
        const OthersMayRun others_may_run;
        return verify::regenerate_pinned(pattern, calling(progress));
      },
      "pattern"_a, "progress"_a.none());
  module.def("oracle_cast", oracle_cast, "inputs"_a, "source"_a, "target"_a, "rounding"_a,
             "saturate"_a, "The verifier's own answers, as bytes.");
}

}  // namespace lanewise
