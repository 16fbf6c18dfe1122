// Prints a program as one kernel, in any dialect.
#include <map>

#include "codegen/dialect.h"
#include "codegen/expression.h"
#include "codegen/mover.h"
#include "ir/lower.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

/// A workgroup's reduction has two levels, of this many values each.
constexpr int kFan = 16;
static_assert(kFan * kFan == kThreads);

Program lowered(Program program, const Dialect& dialect) {
  const Claims claims = [&](const Graph& graph, const Node& node) {
    return !dialect.native(graph, node).name.empty() ||
           (node.op == Op::Cast && is_plain(cast_spec(graph, node), dialect.flaws));
  };
  program.graph = lower(correct(program.graph, dialect.flaws), claims);
  if (!dialect.flaws.has_float64) program.graph = without_float64(program.graph);
  return program;
}

bool is_branch(const Node& node) { return node.op == Op::Select && node.imm == kSeldom; }

/// False for the nodes that are needed only within branches of their own section.
std::vector<bool> always_computed(const Graph& graph) {
  std::vector<bool> always(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (node.op < Op::Add || node.op > Op::Convert) always[id] = true;
    for (size_t k = 0; k < node.in.size(); ++k) {
      if (node.in[k] == kNone) continue;
      const bool is_inside = !always[id] || (is_branch(node) && k == 1);
      if (!is_inside || section_of(graph[node.in[k]]) != section_of(node))
        always[node.in[k]] = true;
    }
  }
  return always;
}

class Printer {
 public:
  Printer(const Program& program, const Dialect& dialect)
      : program_(lowered(program, dialect)),
        dialect_(dialect),
        graph_(program_.graph),
        always_(always_computed(graph_)),
        mover_(program_, out_) {}

  Source print() {
    const int chunk = program_.has_reductions() ? kSumChunk : mover_.pass();
    find_row(chunk);
    print_section(Section::Head);
    if (program_.has_elements) {
      print_elements(chunk);
    } else {
      print_section(Section::Tail);
    }

    const int table_words = 1 + program_.item_words() + program_.group_words;
    const bool is_inline = program_.walk.single && table_words <= dialect_.max_inline_words;
    std::string source(dialect_.prelude);
    for (const auto& [name, definition] : helpers_) source += definition;
    source += dialect_.entry(shared_, is_inline ? table_words : 0) + out_.code() + "}\n";
    return {source, chunk, is_inline, program_.has_elements ? 1U : kThreads};
  }

 private:
  std::string value(Id id) const { return value_name(graph_, id); }
  std::string bits(Id id) const {
    return reinterpret(value(id), graph_[id].type, word_type(graph_[id].type));
  }
  static std::string declare(DType type) {
    return text(type == DType::Float32 || type == DType::Float64 ? "EXACT " : "", type_name(type),
                " ");
  }
  std::vector<Id> nodes_of(Op first, Op second) const {
    std::vector<Id> found;
    for (Id id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op == first || graph_[id].op == second) found.push_back(id);
    }
    return found;
  }

  void find_row(int chunk) {
    if (!program_.has_elements) {
      out_.line("u32 place = WORKGROUP * ", kThreads, "u + THREAD;");
      out_.line("if (place >= ITEMS) return;");
    } else if (program_.walk.single || program_.whole_rows) {
      out_.line("u32 place = WORKGROUP;");
      out_.line("u32 chunk = ", program_.whole_rows ? "0u" : "place", ";");
    } else {
      out_.line("u32 place = 0u;");
      out_.open("for (u32 span = ITEMS; span > 1u; span -= span / 2u)");
      out_.line("if (TO(u32, TABLE(place + span / 2u)) <= WORKGROUP) place += span / 2u;");
      out_.close();
      out_.line("u32 chunk = WORKGROUP - TO(u32, TABLE(place));");
    }
    if (program_.walk.single) {
      out_.line("const u32 row = 1u;");
      out_.line("const u32 group = ", 1 + program_.item_words(), "u;");
    } else {
      out_.line("u32 row = ITEMS + place * ", program_.item_words(), "u;");
      out_.line("u32 group = TO(u32, TABLE(row + ", Program::kGroupWord, "u));");
    }
    if (program_.has_elements) out_.line("u64 begin = TO(u64, chunk) * U64(", chunk, ");");
  }

  std::string compute(const Node& node) {
    const auto [a, b, c] = node.in;
    const auto imm = static_cast<int>(node.imm);
    const DType word = word_type(node.type);
    switch (node.op) {
      case Op::Load: return reinterpret(mover_.loaded(imm), word, node.type);
      case Op::RowWord: return text("TABLE(row + ", Program::column_word(imm), "u)");
      case Op::GroupWord: return text("TABLE(group + ", imm, "u)");
      // The terms share no bit. Unlike a sum, this lets a hash of them start once for the thread.
      case Op::IndexLow:
        return text("(TO(u32, base) | at) ^ (u * ", mover_.pass() / mover_.runs(), "u + j)");
      case Op::IndexHigh: return "TO(u32, begin >> 32)";
      case Op::Chunk: return "chunk";
      case Op::Code: return "THREAD";
      case Op::Lookup: return text("entry", a, "(", value(b), ")");
      case Op::Read:
        return reinterpret(text("load", size_of(node.type), "(", value(a), ")"), word, node.type);
      case Op::Cast:
      case Op::Call: {
        const Helper helper = dialect_.native(graph_, node);
        helpers_[helper.name] = helper.definition;
        return text(helper.name, "(", value(a), b == kNone ? "" : ", ", value(b),
                    c == kNone ? "" : ", ", value(c), ")");
      }
      default: return expression(graph_, node);
    }
  }

  std::string write(const Node& node) const {
    return text("store", size_of(node.type), "(", value(node.in[0]), ", ", bits(node.in[1]), ");");
  }

  void print_value(Id id) {
    const Node& node = graph_[id];
    if (!is_branch(node) || !always_[id]) {
      return out_.line(declare(node.type), "v", id, " = ", compute(node), ";");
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

  void print_section(Section section) {
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (section_of(node) != section || !always_[id]) continue;
      const auto [a, b, c] = node.in;
      switch (node.op) {
        case Op::Constant: break;
        case Op::Skip: out_.line("if (", value(a), ") return;"); break;
        case Op::Store: mover_.put(static_cast<int>(node.imm), bits(a)); break;
        case Op::Write: out_.line("if (", value(c), ") ", write(node)); break;
        case Op::Raise:
          out_.line("if (", value(c), " && ", mover_.has_element(), ") raised", id, " = true;");
          break;
        case Op::Sum:
        case Op::Largest: {
          const std::string lane = text("lanes", id, lanes_of(node) == 1 ? "[0]" : "[j]");
          out_.line("if (", mover_.has_element(), ") ", lane, " = ",
                    combine(node, lane, bits_if_integer(a)), ";");
          break;
        }
        default: print_value(id);
      }
    }
  }

  // Only a sum of floats depends on its order. Integers add as unsigned, so that they wrap.
  int lanes_of(const Node& reduction) const {
    return is_float(reduction.type) ? program_.walk.vector : 1;
  }
  static DType lane_type(const Node& reduction) {
    return is_float(reduction.type) ? reduction.type : word_type(reduction.type);
  }
  std::string bits_if_integer(Id id) const {
    return is_float(graph_[id].type) ? value(id) : bits(id);
  }
  static std::string combine(const Node& reduction, std::string_view a, std::string_view b) {
    return reduction.op == Op::Sum ? text(a, " + ", b) : text(a, " > ", b, " ? ", a, " : ", b);
  }

  /// Leaves the pairwise result of an array in its first element.
  void fold(const Node& reduction, const std::string& array, int count) {
    for (int step = 1; step < count; step *= 2) {
      for (int i = 0; i < count; i += 2 * step) {
        const std::string first = text(array, "[", i, "]");
        out_.line(first, " = ", combine(reduction, first, text(array, "[", i + step, "]")), ";");
      }
    }
  }

  void fold_shared(Id id, std::string_view index) {
    const std::string array = text("parts", id);
    out_.line(declare(lane_type(graph_[id])), array, "[", kFan, "];");
    out_.unrolled("i", kFan);
    out_.line(array, "[i] = sums", id, "[", index, "];");
    out_.close();
    fold(graph_[id], array, kFan);
  }

  // Through shared memory alone, so that the tree does not depend on the width of a warp. Each 16
  // values are followed by a gap, which avoids bank conflicts and takes their result.
  void print_reductions(const std::vector<Id>& reductions) {
    for (const Id id : reductions) {
      const Node& node = graph_[id];
      shared_ +=
          text("SHARED(", type_name(lane_type(node)), ", sums", id, ", ", kThreads + kFan, ");\n");
      fold(node, text("lanes", id), lanes_of(node));
      out_.line("sums", id, "[THREAD + THREAD / ", kFan, "u] = lanes", id, "[0];");
    }
    out_.line("BARRIER();");
    out_.open("if (THREAD < ", kFan, "u)");
    for (const Id id : reductions) {
      fold_shared(id, text("THREAD * ", kFan + 1, "u + i"));
      out_.line("sums", id, "[THREAD * ", kFan + 1, "u + ", kFan, "u] = parts", id, "[0];");
    }
    out_.close();
    out_.line("BARRIER();");
    out_.line("if (THREAD != 0u) return;");
    for (const Id id : reductions) {
      const Node& node = graph_[id];
      fold_shared(id, text("i * ", kFan + 1, "u + ", kFan, "u"));
      out_.line(declare(node.type), "v", id, " = ",
                reinterpret(text("parts", id, "[0]"), lane_type(node), node.type), ";");
    }
    print_section(Section::Tail);
  }

  // Each thread computes one entry, while its loads are on their way.
  void fill_tables() {
    if (!graph_.contains(Op::Lookup)) return;
    out_.open("if (base == begin)");
    print_section(Section::Table);
    std::map<Id, DType> entries;
    for (const Id id : nodes_of(Op::Lookup, Op::Lookup))
      entries[graph_[id].in[0]] = graph_[id].type;
    for (const auto& [id, type] : entries) {
      shared_ += text("SHARED(u", 8 * size_of(type), ", entries", id, ", ", kThreads, ");\n");
      helpers_[text("entry", id)] =
          text("#define entry", id, "(code) TO(u32, entries", id, "[code])\n");
      out_.line("entries", id, "[THREAD] = TO(u", 8 * size_of(type), ", ", value(id), ");");
    }
    out_.line("BARRIER();");
    out_.close();
  }

  void print_pass() {
    mover_.load();
    fill_tables();
    out_.unrolled("u", mover_.runs());
    out_.open("if (", mover_.has_run(), ")");
    mover_.begin_run();
    out_.unrolled("j", program_.walk.vector);
    print_section(Section::Body);
    out_.close();
    mover_.store_run();
    out_.close(2);
  }

  void print_elements(int chunk) {
    const std::vector<Id> reductions = nodes_of(Op::Sum, Op::Largest);
    const std::vector<Id> raises = nodes_of(Op::Raise, Op::Raise);
    const std::string pass = text("U64(", mover_.pass(), ")");
    mover_.read_layout();
    for (const Id id : raises) out_.line("bool raised", id, " = false;");
    for (const Id id : reductions) {
      const DType type = lane_type(graph_[id]);
      out_.line(declare(type), "lanes", id, "[", lanes_of(graph_[id]), "];");
      for (int j = 0; j < lanes_of(graph_[id]); ++j)
        out_.line("lanes", id, "[", j, "] = TO(", type_name(type), ", 0);");
    }
    out_.line("u64 end = TABLE(row + ", Program::kCountWord, "u);");
    if (reductions.empty()) {
      out_.open();
      out_.line("u64 base = begin;");
    } else {
      if (!program_.whole_rows)
        out_.line("if (end > begin + U64(", chunk, ")) end = begin + U64(", chunk, ");");
      out_.open("for (u64 base = begin; base < end; base += ", pass, ")");
    }
    out_.line("u32 left = TO(u32, end - base < ", pass, " ? end - base : ", pass, ");");
    print_pass();
    out_.close();
    for (const Id id : raises) out_.line("if (raised", id, ") ", write(graph_[id]));
    if (!reductions.empty()) print_reductions(reductions);
  }

  const Program program_;
  const Dialect& dialect_;
  const Graph& graph_;
  const std::vector<bool> always_;
  Writer out_;
  Mover mover_;
  std::string shared_;
  std::map<std::string, std::string> helpers_;
};

}  // namespace

Source print(const Program& program, const Dialect& dialect) {
  return Printer(program, dialect).print();
}

}  // namespace lanewise
