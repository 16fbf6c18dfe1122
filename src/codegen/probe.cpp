// One kernel tries every float primitive. Each thread takes its operands from an item of the table.
#include <random>

#include "codegen/flaws.h"
#include "core/backend.h"
#include "core/float_mode.h"
#include "core/text.h"
#include "ir/convert.h"
#include "ir/machine_type.h"
#include "ir/program.h"

namespace lanewise {
namespace {

constexpr uint32_t kItems = 4096;
/// An item's fields: the address of its results, then the operands of each type.
constexpr int kOperands = 3;

constexpr std::array<std::pair<Op, std::string_view>, 7> kNames{{{Op::Add, "add"},
                                                                 {Op::Mul, "multiply"},
                                                                 {Op::Fma, "fma"},
                                                                 {Op::Div, "divide"},
                                                                 {Op::Sqrt, "sqrt"},
                                                                 {Op::Lt, "compare"},
                                                                 {Op::Convert, "convert"}}};

struct Trial {
  Op op;
  DType type;
  Id result;
  bool wrong = false;
  bool wrong_near_zero = false;
  bool zeroed = false;
};

void add_trials(Program& program, DType type, std::vector<Trial>& trials) {
  Graph& graph = program.graph;
  const auto word = [&](uint64_t bits) { return graph.constant(DType::UInt64, bits); };
  const auto add = [&](Op op, Id result) {
    const Id address = graph.add(Op::Add, DType::UInt64, graph.leaf(Op::Field, DType::UInt64),
                                 word(trials.size() * sizeof(uint64_t)));
    const Id bits = graph.add(Op::Convert, DType::UInt64, to_word(graph, result));
    graph.add(Op::Write, DType::UInt64, address, bits, graph.constant(DType::Bool, 1));
    trials.push_back({op, type, result});
  };
  std::array<Id, kOperands> words{};
  for (Id& id : words) id = graph.leaf(Op::Field, DType::UInt64, program.fields++);
  const Id a = from_word(graph, words[0], type);
  const Id b = from_word(graph, words[1], type);
  const Id c = from_word(graph, words[2], type);
  add(Op::Add, graph.add(Op::Add, type, a, c));
  add(Op::Mul, graph.add(Op::Mul, type, b, c));
  add(Op::Fma, graph.add(Op::Fma, type, a, b, c));
  add(Op::Div, graph.add(Op::Div, type, a, b));
  add(Op::Sqrt, graph.add(Op::Sqrt, type, a));
  for (const Op op : {Op::Lt, Op::Le, Op::Eq, Op::Ne})
    add(Op::Lt, graph.add(op, DType::Bool, a, b));

  // Just above a tie of float32, which a conversion by way of float64 would take for the tie.
  const Id near_tie = graph.add(Op::Or, DType::UInt64, word(uint64_t{1} << 39 | 1),
                                graph.add(Op::Shl, DType::UInt64, words[0], word(40)));
  for (const Id integer : {near_tie, graph.add(Op::Bitcast, DType::Int64, words[0])}) {
    add(Op::Convert, graph.add(Op::Convert, type, integer));
  }
  if (type != DType::Float64) return;
  add(Op::Convert, graph.add(Op::Convert, DType::Float32, a));
  const Id narrow = from_word(graph, graph.leaf(Op::Field, DType::UInt64, 1), DType::Float32);
  add(Op::Convert, graph.add(Op::Convert, type, narrow));
}

/// Half are near 1. The others are subnormal, or lead there.
uint64_t random_operand(DType type, std::mt19937_64& random) {
  const FloatFormat format = float_format(type);
  const std::array<int, 6> far{
      0, 0, 1, format.bias / 2 - 4, std::max(format.bias - 135, 2), 2 * format.bias};
  const uint64_t field = random() % 2 == 0 ? format.bias - 2 + random() % 5 : far[random() % 6];
  return (random() & (format.sign_bit() | (format.min_normal_code() - 1))) |
         field << format.mantissa_bits;
}

uint64_t code_of(DType type, uint64_t bits) { return bits & float_format(type).magnitude_mask(); }

void judge_row(const Graph& graph, const uint64_t* row, const uint64_t* found,
               std::vector<Trial>& trials) {
  struct Known {
    uint64_t bits = 0;
    bool met_subnormal = false;
  };
  std::vector<Known> nodes(graph.size());
  const auto known = [&](Id id) { return id == kNone ? Known() : nodes[id]; };
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (is_effect(node.op)) continue;
    const Known a = known(node.in[0]), b = known(node.in[1]), c = known(node.in[2]);
    const uint64_t bits = node.op == Op::Constant ? node.imm
                          : node.op == Op::Field
                              ? row[Program::field_word(static_cast<int>(node.imm))]
                              : evaluate(node, graph[node.in[0]].type, a.bits, b.bits, c.bits);
    const bool is_subnormal = is_float(node.type) && code_of(node.type, bits) - 1 <
                                                         float_format(node.type).min_normal_code();
    nodes[id] = {bits, is_subnormal || a.met_subnormal || b.met_subnormal || c.met_subnormal};
  }
  for (Trial& trial : trials) {
    const uint64_t bits = *found++;
    const Known expected = nodes[trial.result];
    const DType type = graph[trial.result].type;
    const auto is_nan = [&](uint64_t x) {
      return is_float(type) && code_of(type, x) > float_format(type).overflow_code();
    };
    if (bits == expected.bits || (is_nan(bits) && is_nan(expected.bits))) continue;
    (expected.met_subnormal ? trial.wrong_near_zero : trial.wrong) = true;
    trial.zeroed |= expected.met_subnormal && is_float(type) && code_of(type, bits) == 0;
  }
}

}  // namespace

Flaws probe(Runtime& device, bool has_float64) {
  const DefaultFloatMode float_mode;
  std::vector<DType> types{DType::Float32};
  if (has_float64) types.push_back(DType::Float64);
  Program program;
  program.fields = 1;
  std::vector<Trial> trials;
  for (const DType type : types) add_trials(program, type, trials);

  std::vector<uint64_t> found(kItems * trials.size());
  const size_t row_bytes = trials.size() * sizeof(uint64_t);
  const std::shared_ptr<void> results = device.allocate(kItems * row_bytes);
  std::vector<uint64_t> table(kItems * (1 + program.item_words()));
  const auto row = [&](size_t i) { return &table[kItems + i * program.item_words()]; };
  std::mt19937_64 random;
  for (size_t i = 0; i < kItems; ++i) {
    table[i] = i;
    uint64_t* column = row(i) + Program::field_word(0);
    *column++ = reinterpret_cast<uintptr_t>(results.get()) + i * row_bytes;
    for (const DType type : types) {
      for (int k = 0; k < kOperands; ++k) *column++ = random_operand(type, random);
    }
  }
  const std::shared_ptr<const Executable> kernel = device.compile(program);
  const std::array launches{Launch{kernel.get(), table, kItems, kItems}};
  device.submit({}, {launches, 0, [](uint64_t /*scratch*/) {}});
  device.download(found.data(), results.get(), kItems * row_bytes, {});
  for (size_t i = 0; i < kItems; ++i) {
    judge_row(program.graph, row(i), &found[i * trials.size()], trials);
  }

  Flaws flaws;
  flaws.has_float64 = has_float64;
  for (const Trial& trial : trials) {
    FloatFlaws& of_type = trial.type == DType::Float64 ? flaws.float64 : flaws.float32;
    if (trial.wrong) of_type.set_inexact(trial.op);
    if (trial.wrong ? trial.zeroed : trial.wrong_near_zero) of_type.set_flushing(trial.op);
  }
  return flaws;
}

std::string describe(const Flaws& flaws) {
  std::vector<std::string> sentences;
  for (const DType type : {DType::Float32, DType::Float64}) {
    const FloatFlaws found = flaws.of(type);
    std::vector<std::string> parts;
    std::vector<std::string_view> flushing;
    for (const auto& [op, name] : kNames) {
      if (found.flushes(op)) flushing.push_back(name);
      if (!found.is_inexact(op)) continue;
      if (op == Op::Add || op == Op::Mul) {
        sentences.push_back(text("NOT corrected in ", type, ": inexact ", name));
      } else {
        parts.push_back(text(op == Op::Fma ? "unfused " : "inexact ", name));
      }
    }
    if (!flushing.empty()) parts.push_back("subnormals flushed by " + join(flushing, "/"));
    if (!parts.empty()) sentences.push_back(text("corrected in ", type, ": ", join(parts)));
  }
  return sentences.empty() ? "arithmetic needs no correction" : join(sentences, "; ");
}

}  // namespace lanewise
