#include "codegen/statements.h"

#include <algorithm>

#include "codegen/expression.h"
#include "ir/lower.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

bool is_branch(const Node& node) { return node.op == Op::Select && node.imm == kSeldom; }

/// A branch can hold only what is computed as often as itself.
std::vector<bool> always_computed(const Graph& graph) {
  std::vector<bool> always(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (node.op < Op::Add || node.op > Op::Convert) always[id] = true;
    for (size_t k = 0; k < node.in.size(); ++k) {
      if (node.in[k] == kNone) continue;
      const Node& in = graph[node.in[k]];
      const bool is_inside = !always[id] || (is_branch(node) && k == 1);
      if (!is_inside || in.scope != node.scope || section_of(in) != section_of(node))
        always[node.in[k]] = true;
    }
  }
  return always;
}

/// A device function that adds two floats correctly.
std::string corrected_addition(std::string_view name, DType type, const Dialect& dialect) {
  Graph plain;
  const Id a = plain.leaf(Op::Load, type, 0);
  plain.add(Op::Store, type, plain.add(Op::Add, type, a, plain.leaf(Op::Load, type, 1)));
  const Graph graph = lower_for(plain, dialect);
  const Id store = graph.effects()[0];
  Writer body;
  Statements statements(graph, dialect, body,
                        [&](Id id) { return graph[id].imm == 0 ? "a" : "b"; });
  for (Id id = 0; id < store; ++id) statements.print(id);
  const std::string_view real = type_name(type);
  return text("FUNCTION ", real, " ", name, "(", real, " a, ", real, " b) {\n", body.code(),
              "  return ", statements.value(graph[store].in[0]), ";\n}\n");
}

}  // namespace

Graph lower_for(const Graph& graph, const Dialect& dialect) {
  const Claims claims = [&](const Graph& lowered, const Node& node) {
    return !dialect.native(lowered, node).name.empty() ||
           (node.op == Op::Cast && is_plain(cast_spec(lowered, node), dialect.flaws));
  };
  Graph lowered = lower(correct(graph, dialect.flaws), claims);
  return dialect.flaws.has_float64 ? lowered : without_float64(lowered);
}

Statements::Statements(const Graph& graph, const Dialect& dialect, Writer& out, Fetch fetch)
    : graph_(graph),
      dialect_(dialect),
      out_(out),
      fetch_(std::move(fetch)),
      always_(always_computed(graph)) {}

std::string Statements::value(Id id) const { return value_name(graph_, id); }

std::string Statements::bits(Id id) const {
  return reinterpret(value(id), graph_[id].type, word_type(graph_[id].type));
}

std::string Statements::declare(DType type) {
  return text(type == DType::Float32 || type == DType::Float64 ? "EXACT " : "", type_name(type),
              " ");
}

std::string Statements::compute(Id id) {
  const Node& node = graph_[id];
  const auto [a, b, c] = node.in;
  const auto imm = static_cast<int>(node.imm);
  switch (node.op) {
    case Op::Field: return text("TABLE(item + ", Program::field_word(imm), "u)");
    case Op::HostWord: return text("TABLE(host + ", imm, "u)");
    case Op::Lookup: return text("entry", a, "(", value(b), ")");
    case Op::Read:
      return reinterpret(text("load", size_of(node.type), "(", value(a), ")"), word_type(node.type),
                         node.type);
    case Op::Div:
    case Op::Cast:
    case Op::Call: {
      const Helper helper = dialect_.native(graph_, node);
      if (helper.name.empty()) return expression(graph_, node);
      define(helper.name, helper.definition);
      return text(helper.name, "(", value(a), b == kNone ? "" : ", ", value(b),
                  c == kNone ? "" : ", ", value(c), ")");
    }
    default:
      return is_leaf(node.op) || is_reduction(node.op) ? fetch_(id) : expression(graph_, node);
  }
}

std::string Statements::write(const Node& node) const {
  return text("store", size_of(node.type), "(", value(node.in[0]), ", ", bits(node.in[1]), ");");
}

void Statements::print(Id id) {
  const Node& node = graph_[id];
  if (node.op == Op::Skip) return out_.line("if (", value(node.in[0]), ") return;");
  if (node.op == Op::Write) return out_.line("if (", value(node.in[2]), ") ", write(node));
  if (node.op != Op::Constant && always_[id]) print_value(id);
}

void Statements::print_value(Id id) {
  const Node& node = graph_[id];
  if (!is_branch(node) || !always_[id]) {
    return out_.line(declare(node.type), "v", id, " = ", compute(id), ";");
  }
  const auto [condition, seldom, usual] = node.in;
  out_.line(declare(node.type), "v", id, " = ", value(usual), ";");
  out_.open("if (", value(condition), ")");
  const auto inside = graph_.needed_by(std::array{seldom}, [&](Id at) { return always_[at]; });
  for (Id step = 0; step < id; ++step) {
    if (inside[step] && !always_[step]) print_value(step);
  }
  out_.line("v", id, " = ", value(seldom), ";");
  out_.close();
}

DType Statements::term_type(const Node& reduction) {
  return is_float(reduction.type) ? reduction.type : word_type(reduction.type);
}

std::string Statements::term(const Node& reduction) const {
  return reinterpret(value(reduction.in[0]), reduction.type, term_type(reduction));
}

std::string Statements::combine(const Node& reduction, std::string_view a, std::string_view b) {
  if (reduction.op != Op::Sum) return text(a, " > ", b, " ? ", a, " : ", b);
  if (!dialect_.flaws.of(reduction.type).flushes(Op::Add)) return text(a, " + ", b);
  const std::string name = text("add_", type_name(reduction.type));
  if (!helpers_.contains(name)) define(name, corrected_addition(name, reduction.type, dialect_));
  return text(name, "(", a, ", ", b, ")");
}

void Statements::fold(const Node& reduction, std::string_view array, int count, int first) {
  for (int step = 1; step < count; step *= 2) {
    for (int i = 0; i + step < count; i += 2 * step) {
      const std::string left = text(array, "[", first + i, "]");
      out_.line(left, " = ", combine(reduction, left, text(array, "[", first + i + step, "]")),
                ";");
    }
  }
}

void Statements::share(std::string_view type, const std::string& name, int count) {
  shared_[name] = {std::string(type), std::max(count, shared_[name].second)};
}

void Statements::define(const std::string& name, std::string definition) {
  helpers_[name] = std::move(definition);
}

Source Statements::finish(const Program& program, int64_t chunk) const {
  const int table_words = 1 + program.item_words() + program.host_words;
  const bool is_inline = program.walk.single && table_words <= dialect_.max_inline_words;
  std::string arrays;
  for (const auto& [name, array] : shared_) {
    arrays += text("SHARED(", array.first, ", ", name, ", ", array.second, ");\n");
  }
  std::string source(dialect_.prelude);
  const int workgroups = program.walk.units.workgroups;
  if (workgroups > 0 && dialect_.to_fit) source += dialect_.to_fit(workgroups);
  for (const auto& [name, definition] : helpers_) source += definition;
  source += dialect_.entry(arrays, is_inline ? table_words : 0) + out_.code() + "}\n";
  return {source, chunk, is_inline, program.kind == Program::Kind::Scalars ? kWorkgroup : 1U};
}

}  // namespace lanewise
