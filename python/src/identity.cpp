// What tells one kernel from another in any process: what its body did, and how it was derived.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "autodiff/derived.h"
#include "formula.h"

namespace lanewise {
namespace {

using namespace nb::literals;

/// The arguments of each `backward_of` that leads from a root to a derived kernel.
using Derivation = std::vector<std::pair<size_t, std::vector<bool>>>;

bool find_derivation(const Kernel::Cache& from, const Kernel::Cache& to, Derivation& path) {
  if (&from == &to) return true;
  for (const auto& [step, backward] : from.backwards) {
    path.push_back(step);
    if (find_derivation(*backward, to, path)) return true;
    path.pop_back();
  }
  return false;
}

Derivation derivation_of(const Formula& formula) {
  const std::scoped_lock lock(setup_mutex());
  Derivation path;
  find_derivation(*formula.kernel.cache()->root, *formula.kernel.cache(), path);
  return path;
}

Formula derive(Formula formula, const Derivation& derivation) {
  for (const auto& [results, wanted] : derivation) {
    if (std::cmp_not_equal(wanted.size(), skip_slot(formula.kernel.definition())))
      throw ValueError(text(formula.kernel.definition().name, ": has other parameters"));
    formula.kernel = backward_of(formula.kernel, results, wanted);
  }
  return formula;
}

std::string describe(const Request& request) {
  const std::string kind = text("request ", static_cast<int>(request.kind));
  const Group* const group = std::get_if<Group>(&request.over);
  if (group == nullptr) return text(kind, " over ", static_cast<int>(std::get<Over>(request.over)));
  std::string line = text(kind, " block ", group->height(), " ", group->width(), " axes");
  for (const int axis : group->whole_axes()) line += text(" ", axis);
  return line;
}

/// All of a recording that a schedule or a gradient can depend on.
std::string describe(const Recording& recording) {
  std::string lines = text("tensors ", recording.tensors, "\n");
  std::vector<Id> roots;
  for (const auto& [node, type] : recording.results) {
    lines += text("result ", type.dtype, " ", static_cast<int>(type.strength), "\n");
    roots.push_back(node);
  }
  for (const auto& [slot, value, condition, is_flag] : recording.effects) {
    lines += text(is_flag ? "raise " : "assign ", slot, "\n");
    roots.insert(roots.end(), {value, condition});
  }
  for (const auto& [condition, subject, parameter, need] : recording.requirements) {
    lines += text("require ", parameter, " ", need, "\n");
    roots.insert(roots.end(), {condition, subject});
  }
  if (recording.skip != kNone) {
    lines += "skip\n";
    roots.push_back(recording.skip);
  }
  for (const auto& [slot, block] : recording.blocks)
    lines += text("per_block ", slot, " ", block.along(1), " ", block.along(0), "\n");
  for (const Request& request : recording.requests) lines += describe(request) + "\n";
  for (const auto& [shares, interleaved] : recording.partitions) {
    lines += interleaved ? "turns" : "parts";
    for (const auto [width, like] : shares) lines += like == kNone ? text(" ", width) : " like";
    lines += "\n";
  }
  std::ranges::copy(recording.measured(), std::back_inserter(roots));
  return lines + describe(recording.graph, roots) + "\n";
}

/// One text for each recording that the call uses, in the order of its items; and one more if it
/// matches by size.
std::vector<std::string> recordings_of(const Plan& outline) {
  std::vector<const Recording*> seen;
  std::vector<std::string> texts;
  for (const Batch& batch : outline.state().batches()) {
    if (std::ranges::count(seen, batch.recording) == 0)
      texts.push_back(describe(*seen.emplace_back(batch.recording)));
  }
  if (outline.state().arguments().kernel().by_size) texts.emplace_back("by size\n");
  return texts;
}

}  // namespace

void bind_identity(nb::module_& module) {
  module.def(
      "root_name",
      [](const Formula& formula) { return formula.kernel.cache()->root->definition.name; },
      "formula"_a);
  module.def("derivation_of", derivation_of, "formula"_a);
  module.def("derive", derive, "formula"_a, "derivation"_a);
  module.def("recordings_of", recordings_of, "outline"_a);
}

}  // namespace lanewise
