#include "plan/batch.h"

#include "ir/machine_type.h"

namespace lanewise {
namespace {

std::string number_text(DType type, uint64_t bits) {
  return with_machine_type(type, [&](auto zero) { return text(from_bits<decltype(zero)>(bits)); });
}

}  // namespace

size_t Batch::add(const Arguments& arguments, size_t item) {
  if (sets.empty() || arguments.set_of(item) != arguments.set_of(sets.back())) sets.push_back(item);
  return sets.size() - 1;
}

void Batch::evaluate_numbers(const Arguments& arguments) {
  const Graph& graph = schedule->numbers;
  const size_t words = schedule->host_words;
  thread_local std::vector<uint64_t> workspace;
  workspace.resize(graph.size() + 1);
  uint64_t* const values = workspace.data() + 1;  // so that kNone can be read
  // A set's checks spill over into the next set's words, which are yet to be written.
  host_words.resize(sets.size() * words + 2 * schedule->checks.size());

  for (size_t set = 0; set < sets.size(); ++set) {
    const size_t item = sets[set];
    uint64_t* const stored = host_words.data() + set * words;
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const auto [a, b, c] = node.in;
      const auto slot = static_cast<int>(node.imm);
      switch (node.op) {
        case Op::Constant: values[id] = node.imm; break;
        case Op::Store: stored[node.imm] = values[a]; break;
        case Op::Argument: values[id] = arguments[slot].word(arguments.index_of(slot, item)); break;
        default: values[id] = evaluate(node, graph[a].type, values[a], values[b], values[c]);
      }
    }
    const uint64_t* verdict = stored + words;
    for (const Schedule::Check& check : schedule->checks) {
      if (verdict[0] == 0) {
        arguments.fail<ValueError>(
            check.parameter < 0 ? "a number" : arguments.label(check.parameter, item), " is ",
            number_text(check.type, verdict[1]), ", but ", check.need);
      }
      verdict += 2;
    }
  }
}

}  // namespace lanewise
