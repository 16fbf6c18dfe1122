#include "schedule/kernel_cache.h"

#include <atomic>

#include "trace/reductions.h"

namespace lanewise {
namespace {

const Recording& recorded(Kernel::Cache& root, const Signature& signature, int first_scalar,
                          const Trace::Label& label) {
  const Definition& definition = root.definition;
  const Signature key = Recording::key(definition, signature, first_scalar);
  return *find_or_make(root.recordings, key, [&] {
    return Recording(definition, key, [&](int parameter) {
      return label(slot_of(parameter, definition.tensors.size(), first_scalar));
    });
  });
}

int first_scalar_of(const Kernel::Cache& kernel) {
  return static_cast<int>(kernel.definition.tensors.size());
}

}  // namespace

Kernel::Cache::Cache(Definition definition) : definition(std::move(definition)) {
  static std::atomic<uint64_t> made = 0;
  serial = ++made;
}

const Recording& recording_for(Kernel::Cache& kernel, const Signature& signature,
                               const Trace::Label& label) {
  return recorded(*kernel.root, signature, first_scalar_of(kernel), label);
}

std::vector<Output> add_formula(Kernel::Cache& kernel, int first_scalar, bool with_effects) {
  if (kernel.is_derived()) return kernel.derive(first_scalar);
  const Trace& trace = Trace::current();
  const Recording& recording = recorded(kernel, trace.signature, first_scalar, trace.label);
  std::vector<Output> outputs;
  for (const Value& value : recording.replay(first_scalar, with_effects)) {
    const Node& node = trace.graph[value.node()];
    outputs.push_back({value, {domain_of(node), trace.width_of(node)}});
  }
  return outputs;
}

std::shared_ptr<const Schedule> schedule_for(Kernel::Cache& kernel, const Signature& signature,
                                             Variant variant, const Trace::Label& label) {
  return *find_or_make(kernel.schedules, {signature, variant}, [&] {
    const Definition& definition = kernel.definition;
    Trace trace(definition.name, signature, label);
    // A constant names the scalar that was given as skip_if too: see Arguments::take_skip.
    const ArgumentType& given = signature.types[skip_slot(definition)];
    const int slot = given.form == ArgumentType::Form::Constant ? static_cast<int>(given.constant)
                                                                : skip_slot(definition);
    if (const Value skip = trace.argument(slot); skip.present()) skip_if(skip);
    const std::vector<Output> outputs = add_formula(kernel, first_scalar_of(kernel), true);
    return std::make_shared<const Schedule>(
        make_schedule(outputs, first_result_slot(definition), variant));
  });
}

}  // namespace lanewise
