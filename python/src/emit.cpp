#include "emit.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "module.h"
#include "tracing.h"

namespace lanewise {
namespace {

using namespace nb::literals;

struct Collector;
thread_local Collector* collector = nullptr;

struct Collector {
  Collector(std::string backend, std::string target)
      : backend(std::move(backend)), target(std::move(target)) {}
  ~Collector() { collector = outer; }
  Collector(const Collector&) = delete;
  Collector& operator=(const Collector&) = delete;

  std::string backend;
  std::string target;
  std::vector<std::string> sources;
  Collector* outer = std::exchange(collector, this);
};

}  // namespace

// A call that a body makes on tensors of its own must still run.
bool is_emitting() { return collector != nullptr && !in_python_body(); }

void collect_sources(const Plan& plan) {
  for (std::string& source : plan.emit(collector->backend, collector->target)) {
    collector->sources.push_back(std::move(source));
  }
}

void bind_emit(nb::module_& module) {
  module.def(
      "sources_of",
      [](const nb::callable& function, std::string backend, std::string target) {
        Collector collected(std::move(backend), std::move(target));
        function();
        return std::move(collected.sources);
      },
      "function"_a, "backend"_a, "target"_a = "",
      "The source of each launch that a function would make.");
}

}  // namespace lanewise
