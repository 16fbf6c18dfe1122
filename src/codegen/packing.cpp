#include "codegen/packing.h"

#include <utility>

namespace lanewise {
namespace {

/// The node behind those that change none of its low bits.
Id origin(const Graph& graph, Id id, int bits) {
  const Node& node = graph[id];
  const bool is_mask = node.op == Op::And && graph.is_constant(node.in[1], (1U << bits) - 1);
  return is_mask || node.op == Op::Bitcast ? origin(graph, node.in[0], bits) : id;
}

/// Whether it is `where(condition, x, 0)`, with one condition for a whole vector.
bool is_guarded(const Graph& graph, const Node& node) {
  if (node.op != Op::Select || node.imm == kSeldom || !graph.is_constant(node.in[2], 0))
    return false;
  const Scope scope = graph[node.in[0]].scope;
  return scope.is_scalar() || scope.is_local();
}

}  // namespace

Packing::Packing(const Program& program, Id store, const Dialect& dialect, std::string words)
    : packed_(program, static_cast<int>(program.graph[store].imm)),
      words_(std::move(words)),
      value_(program.graph[store].in[0]),
      pending_(text("pending", store)) {
  const Graph& graph = program.graph;
  if (!dialect.word_of || packed_.element_bits >= 32 || packed_.bytes < 4) return;
  const Node& last = graph[origin(graph, value_, packed_.element_bits)];
  // A value that varies less often was not computed in this loop. The operands of one that does are
  // at hand, since sweeps keep only arithmetic on floats.
  if (last.scope != Scope::element()) return;
  helper_ = dialect.word_of(graph, last, packed_.element_bits);
  if (helper_.name.empty()) return;
  value_ = last.in[0];
  type_ = graph[value_].type;
  if (!is_guarded(graph, graph[value_])) return;
  guard_ = graph[value_].in[0];
  value_ = graph[value_].in[1];
}

void Packing::begin(Writer& out) const {
  if (helper_.name.empty()) return;
  out.line(Statements::declare(type_), pending_, "[", packed_.bytes * 8 / packed_.element_bits,
           "];");
}

void Packing::put(const Statements& code, Writer& out) const {
  if (helper_.name.empty()) return packed_.set(out, words_, "j", code.bits(value_));
  out.line(pending_, "[j] = ", code.value(value_), ";");
}

void Packing::end(Statements& code, Writer& out) const {
  if (helper_.name.empty()) return;
  code.define(helper_.name, helper_.definition);
  for (int w = 0; w < packed_.words; ++w) {
    const std::string word = text(words_, "[", w, "]");
    out.line(word, " = ", helper_.name, "(", pending_, " + ", w * 32 / packed_.element_bits, ");");
    if (guard_ != kNone) out.line("if (!", code.value(guard_), ") ", word, " = 0u;");
  }
}

}  // namespace lanewise
