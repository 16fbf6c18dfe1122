// Prints a program that takes its elements in memory order, or has none. For `sum(x * 2)`:
//
//     ... find the item and the chunk; the Head
//     f32 lanes5[4] = ...;
//     for (base = begin; base < end; base += 4096) {    // a step of the workgroup
//       ... load every vector of the step
//       for (u ...) for (j ...) {                       // the thread's vectors, and their elements
//         f32 v1 = as_f32(in0[u][j]);                   // the Body
//         f32 v3 = v1 * as_f32(0x40000000u);
//         lanes5[j] = lanes5[j] + v3;
//       }
//     }
//     ... fold the lanes through shared memory; the Tail, in one thread
#include <map>

#include "codegen/addressing.h"
#include "codegen/expression.h"
#include "codegen/flat_mover.h"
#include "codegen/packing.h"
#include "codegen/printers.h"
#include "codegen/statements.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

/// A workgroup's reduction has two levels, of this many values each.
constexpr int kFan = 16;
static_assert(kFan * kFan == kWorkgroup);

class FlatPrinter {
 public:
  FlatPrinter(const Program& program, const Dialect& dialect)
      : program_(program),
        graph_(program.graph),
        code_(graph_, dialect, out_, [this](Id id) { return fetch(id); }),
        mover_(program, out_) {
    for (const Id id : nodes_of(Op::Store, Op::Store)) {
      const auto operand = static_cast<int>(graph_[id].imm);
      packings_.try_emplace(id, program, id, dialect, FlatMover::words(operand));
    }
  }

  Source print() {
    const int chunk = program_.has_reductions() ? kSumChunk : mover_.step();
    const bool has_elements = program_.kind != Program::Kind::Scalars;
    find_item(program_, out_);
    if (has_elements) out_.line("u64 begin = TO(u64, chunk) * U64(", chunk, ");");
    print_section(Section::Head);
    has_elements ? print_elements(chunk) : print_section(Section::Tail);
    return code_.finish(program_, chunk);
  }

 private:
  std::vector<Id> nodes_of(Op first, Op second) const {
    std::vector<Id> found;
    for (Id id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op == first || graph_[id].op == second) found.push_back(id);
    }
    return found;
  }

  std::string fetch(Id id) const {
    const Node& node = graph_[id];
    switch (node.op) {
      case Op::Load:
        return reinterpret(mover_.loaded(static_cast<int>(node.imm)), word_type(node.type),
                           node.type);
      // The terms share no bit. Unlike a sum, this lets a hash of them start once for the thread.
      case Op::IndexLow:
        return text("(TO(u32, base) | at) ^ (u * ", mover_.step() / mover_.vectors(), "u + j)");
      case Op::IndexHigh: return "TO(u32, begin >> 32)";
      case Op::Chunk: return "chunk";
      case Op::Code: return "THREAD";
      default: return reinterpret(text("parts", id, "[0]"), Statements::term_type(node), node.type);
    }
  }

  void print_section(Section section) {
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (section_of(node) != section) continue;
      if (node.op == Op::Store) {
        packings_.at(id).put(code_, out_);
      } else if (node.op == Op::Raise) {
        out_.line("if (", code_.value(node.in[2]), " && ", mover_.has_element(), ") raised", id,
                  " = true;");
      } else if (is_reduction(node.op)) {
        const std::string lane = text("lanes", id, lanes_of(node) == 1 ? "[0]" : "[j]");
        out_.line("if (", mover_.has_element(), ") ", lane, " = ",
                  code_.combine(node, lane, code_.term(node)), ";");
      } else {
        code_.print(id);
      }
    }
  }

  /// Only a sum of floats depends on its order.
  int lanes_of(const Node& reduction) const {
    return is_float(reduction.type) ? program_.walk.vector : 1;
  }

  void fold_shared(Id id, std::string_view index) {
    const std::string array = text("parts", id);
    out_.line(Statements::declare(Statements::term_type(graph_[id])), array, "[", kFan, "];");
    out_.unrolled("i", kFan);
    out_.line(array, "[i] = sums", id, "[", index, "];");
    out_.close();
    code_.fold(graph_[id], array, kFan);
  }

  // Through shared memory alone, so that the tree does not depend on the width of a warp. Each 16
  // values are followed by a gap, which avoids bank conflicts and takes their result.
  void print_reductions(const std::vector<Id>& reductions) {
    for (const Id id : reductions) {
      const Node& node = graph_[id];
      code_.share(type_name(Statements::term_type(node)), text("sums", id), kWorkgroup + kFan);
      code_.fold(node, text("lanes", id), lanes_of(node));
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
      fold_shared(id, text("i * ", kFan + 1, "u + ", kFan, "u"));
      code_.print(id);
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
      const std::string word = text("u", 8 * size_of(type));
      code_.share(word, text("entries", id), kWorkgroup);
      code_.define(text("entry", id),
                   text("#define entry", id, "(code) TO(u32, entries", id, "[code])\n"));
      out_.line("entries", id, "[THREAD] = TO(", word, ", ", code_.value(id), ");");
    }
    out_.line("BARRIER();");
    out_.close();
  }

  void print_step() {
    mover_.load();
    fill_tables();
    out_.unrolled("u", mover_.vectors());
    out_.open("if (", mover_.has_vector(), ")");
    mover_.begin_vector();
    for (const auto& [id, packing] : packings_) packing.begin(out_);
    out_.unrolled("j", program_.walk.vector);
    print_section(Section::Body);
    out_.close();
    for (const auto& [id, packing] : packings_) packing.end(code_, out_);
    mover_.store_vector();
    out_.close(2);
  }

  void print_elements(int chunk) {
    const std::vector<Id> reductions = nodes_of(Op::Sum, Op::Largest);
    const std::vector<Id> raises = nodes_of(Op::Raise, Op::Raise);
    const std::string step = text("U64(", mover_.step(), ")");
    read_layout(program_, out_);
    for (const Id id : raises) out_.line("bool raised", id, " = false;");
    for (const Id id : reductions) {
      const DType type = Statements::term_type(graph_[id]);
      out_.line(Statements::declare(type), "lanes", id, "[", lanes_of(graph_[id]), "];");
      for (int j = 0; j < lanes_of(graph_[id]); ++j)
        out_.line("lanes", id, "[", j, "] = TO(", type_name(type), ", 0);");
    }
    out_.line("u64 end = TABLE(item + ", Program::kCountWord, "u);");
    if (reductions.empty()) {
      out_.open();
      out_.line("u64 base = begin;");
    } else {
      if (program_.kind != Program::Kind::Fold)
        out_.line("if (end > begin + U64(", chunk, ")) end = begin + U64(", chunk, ");");
      out_.open("for (u64 base = begin; base < end; base += ", step, ")");
    }
    out_.line("u32 left = TO(u32, end - base < ", step, " ? end - base : ", step, ");");
    print_step();
    out_.close();
    for (const Id id : raises) out_.line("if (raised", id, ") ", code_.write(graph_[id]));
    if (!reductions.empty()) print_reductions(reductions);
  }

  const Program& program_;
  const Graph& graph_;
  Writer out_;
  Statements code_;
  FlatMover mover_;
  /// By Store.
  std::map<Id, Packing> packings_;
};

}  // namespace

Source print_flat(const Program& program, const Dialect& dialect) {
  return FlatPrinter(program, dialect).print();
}

Source print(const Program& program, const Dialect& dialect) {
  Program lowered = program;
  lowered.graph = lower_for(program.graph, dialect);
  return (program.kind == Program::Kind::Grouped ? print_grouped : print_flat)(lowered, dialect);
}

}  // namespace lanewise
