#include "tools/bench/bench.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "gil.h"
#include "module.h"

namespace lanewise {

void bind_bench(nanobind::module_& module) {
  using namespace nanobind::literals;
  const nanobind::call_guard<OthersMayRun> others_may_run;
  module.attr("bench_full_size") = bench::kFullSize;
  module.def("bench_names", bench::names);
  module.def("bench_devices", bench::real_devices, others_may_run);
  module.def("bench_size", bench::fitting_size, "device"_a, others_may_run);
  module.def(
      "bench",
      [](Device device, const std::vector<std::string>& names, int64_t size) {
        std::vector<std::pair<int64_t, double>> rows;
        for (const auto [bytes, seconds] : bench::measure(device, names, size)) {
          rows.emplace_back(bytes, seconds);
        }
        return rows;
      },
      "device"_a, "names"_a, "size"_a, others_may_run, "The bytes and the seconds of each case.");
}

}  // namespace lanewise
