// Prints a program that takes its elements by units. For `x / sum(x, axis=-1)`:
//
//     ... find the item and the task; the scalars
//     ... load every vector that the thread holds
//     for (u ...) for (r ...) {                         // the first sweep
//       for (j ...) terms2[j] = as_f32(in0[...][j]);
//       ... fold terms2 into parts2[u * 4 + r]
//     }
//     ... exchange parts2 among the row's threads, and fold it into reduced2[u]
//     for (u ...) {                                     // the second
//       f32 v2 = reduced2[u];
//       for (r ...) { for (j ...) out1[j] = bits_f32(div_f32(as_f32(in0[...][j]), v2)); ... store }
//     }
//
// If a unit is too long for the registers, each pass is a loop over its pieces, and loads them
// again. If there are column sums, all of that is inside a loop over the rows of the band.
#include <algorithm>
#include <set>

#include "codegen/exchange.h"
#include "codegen/expression.h"
#include "codegen/grouped_mover.h"
#include "codegen/packing.h"
#include "codegen/printers.h"
#include "ir/machine_type.h"
#include "ir/sweeps.h"

namespace lanewise {
namespace {

using Loop = GroupedMover::Loop;

class GroupedPrinter {
 public:
  GroupedPrinter(const Program& program, const Dialect& dialect)
      : program_(program),
        graph_(program.graph),
        units_(program.walk.units),
        dialect_(dialect),
        code_(graph_, dialect, out_, [this](Id id) { return fetch(id); }),
        mover_(program, out_) {
    for (const Id id : graph_.effects()) {
      const Node& node = graph_[id];
      if (node.op == Op::Raise) raises_.push_back(id);
      if (node.op == Op::Store && graph_[node.in[0]].scope.is_column()) columns_.push_back(id);
    }
  }

  Source print() {
    find_item(program_, out_);
    for (Id id = 0; id < graph_.size(); ++id) {
      if (graph_[id].scope.is_scalar()) code_.print(id);
    }
    mover_.find_task();
    begin_exchanges(dialect_, out_);
    for (const Id id : raises_) out_.line("bool raised", id, " = false;");
    const std::vector<Pass> passes = passes_of(
        graph_, [&](Id id) { return spans_pieces(id); },
        [&](Id id) { return code_.is_always_computed(id); });
    units_.is_resident ? print_resident(passes[0]) : print_in_pieces(passes);
    for (const Id id : raises_) out_.line("if (raised", id, ") ", code_.write(graph_[id]));
    return code_.finish(program_, 0);
  }

 private:
  Loop loop_of(Id id) const { return mover_.loop_of(graph_[id].scope); }
  bool spans_pieces(Id id) const { return !units_.is_resident && loop_of(id) == Loop::Unit; }
  int operand_of(Id id) const { return static_cast<int>(graph_[id].imm); }
  DType term_type(Id id) const { return Statements::term_type(graph_[id]); }
  std::string zero(Id id) const { return text("TO(", type_name(term_type(id)), ", 0)"); }
  /// A lane past the end takes no part in a reduction.
  std::string masked(Id id, std::string_view term) const {
    return text(mover_.has_column(), " ? ", term, " : ", zero(id));
  }
  std::string column_sum(Id id) const {
    return text("column", id, "[r * ", program_.walk.vector, "u + j]");
  }
  std::string kept(Id id) const {
    return text("kept", id, "[(u * ", units_.vectors, "u + r) * ", program_.walk.vector, "u + j]");
  }
  std::string by_vector() const { return text("[u * ", units_.vectors, "u + r]"); }

  /// Only a sum of floats depends on its order. The others fold all that a thread has at once.
  bool folds_early(Id id) const { return loop_of(id) == Loop::Unit && !is_float(graph_[id].type); }

  std::string fetch(Id id) const {
    const Node& node = graph_[id];
    if (node.op == Op::Offset) return mover_.offset(operand_of(id));
    if (node.op == Op::Load)
      return reinterpret(mover_.loaded(operand_of(id)), word_type(node.type), node.type);
    return reinterpret(text("reduced", id, loop_of(id) == Loop::Unit ? "[u]" : by_vector()),
                       term_type(id), node.type);
  }

  /// What some sweep of these passes loads, among the operands that `is_due` holds for.
  template <class Test>
  std::vector<int> loads(std::span<const Pass> passes, Test is_due) const {
    std::vector<int> operands;
    for (Id id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op != Op::Load || !is_due(operand_of(id))) continue;
      const auto needs = [&](const Sweep& sweep) { return sweep.needs[id]; };
      const auto has_need = [&](const Pass& pass) { return std::ranges::any_of(pass, needs); };
      if (std::ranges::any_of(passes, has_need)) operands.push_back(operand_of(id));
    }
    return operands;
  }

  bool has_turns() const { return !columns_.empty() || units_.turns > 1; }
  bool is_tight() const { return units_.is_tight && dialect_.to_fit; }

  /// With operands that are loaded a turn early, a turn before the first only loads.
  void open_band(const std::vector<int>& early = {}) {
    const std::string_view type = index_type(program_.walk);
    mover_.begin_early_loads(early);
    if (!has_turns()) {
      out_.open();
      out_.line(type, " row = 0;");
    } else {
      out_.open("for (", type, " row = ", early.empty() ? 0 : -units_.rows, "; ", mover_.has_turn(),
                "; row += ", units_.rows, ")");
    }
    if (!early.empty()) {
      mover_.load_early(early);
      out_.line("if (row < 0) continue;");
    }
    mover_.place_units();
  }

  void declare_zeros(Id reduction, const std::string& array, int count) {
    out_.line(Statements::declare(term_type(reduction)), array, "[", count, "];");
    out_.unrolled("i", count);
    out_.line(array, "[i] = ", zero(reduction), ";");
    out_.close();
  }

  void begin_columns() {
    std::set<Id> begun;  // several stores may take one sum
    for (const Id store : columns_) {
      const Id sum = graph_[store].in[0];
      if (!begun.insert(sum).second) continue;
      declare_zeros(sum, text("column", sum), units_.vectors * program_.walk.vector);
      if (units_.is_resident) continue;
      // A long row's sums wait in memory for the next row.
      out_.open("if (row > 0)");
      mover_.load_band(operand_of(store), column_sum(sum), term_type(sum));
      out_.close();
    }
  }

  void store_columns() {
    for (const Id store : columns_) {
      const Id sum = graph_[store].in[0];
      mover_.store_band(operand_of(store), column_sum(sum), term_type(sum));
    }
  }

  void print_resident(const Pass& pass) {
    mover_.place_vectors("0");
    begin_columns();
    mover_.load(loads({&pass, 1}, [&](int operand) { return mover_.is_repeated(operand); }));
    const auto is_early = [&](int operand) {
      return units_.loads_early && dialect_.to_fit &&
             program_.walk.access[operand] == Access::Vector;
    };
    const std::vector<int> early = loads({&pass, 1}, is_early);
    const std::vector<int> streams = loads({&pass, 1}, [&](int operand) {
      return !mover_.is_repeated(operand) && !is_early(operand);
    });
    // Column sums take registers, so few workgroups fit, and memory would idle while they compute.
    if (has_turns() || (units_.rows_ahead > 0 && !dialect_.prefetches_by_loading))
      mover_.begin_prefetches(streams, dialect_.prefetches_by_loading);
    open_band(early);
    mover_.load(streams);
    mover_.prefetch();
    for (const Sweep& sweep : pass) {
      if (is_tight() && &sweep != &pass.front())
        mover_.forget(loads({&pass, 1}, [](int) { return true; }));
      print_sweep(sweep, &sweep == &pass.back());
    }
    out_.close();
    mover_.end_prefetches();
    store_columns();
  }

  void print_in_pieces(const std::vector<Pass>& passes) {
    const std::string_view type = index_type(program_.walk);
    const int piece = units_.threads * units_.vectors * program_.walk.vector;
    open_band();
    mover_.load(loads(passes, [&](int operand) { return mover_.is_per_unit(operand); }));
    for (const Pass& pass : passes) {
      const bool is_last = &pass == &passes.back();
      const std::vector<Id> reductions = is_last ? std::vector<Id>() : pass.back().ends;
      for (const Id id : reductions) {
        declare_zeros(id, text("reduced", id), 1);
        if (!folds_early(id)) declare_zeros(id, text("levels", id), units_.levels);
      }
      out_.open();
      out_.line("u32 pieces = 0u;");
      // There is always one, since a row without elements still has values to store.
      out_.open("for (", type, " start = 0; start == 0 || start < ", mover_.unit_length(),
                "; start += ", piece, ", ++pieces)");
      mover_.place_vectors("start");
      mover_.load(loads({&pass, 1}, [&](int operand) { return !mover_.is_per_unit(operand); }));
      if (is_last) begin_columns();
      for (const Sweep& sweep : pass) print_sweep(sweep, is_last && &sweep == &pass.back());
      if (is_last) store_columns();
      out_.close();
      end_pieces(reductions);
      out_.close();
    }
    out_.close();
  }

  /// The tree over a unit's pieces grows as a binary counter does: `levels[k]` holds the sum of
  /// 2^k pieces wherever bit k of `pieces` is set. The loops unroll, so those stay in registers.
  void add_piece(Id id) {
    const Node& node = graph_[id];
    const std::string part = text("parts", id, "[0]");
    const std::string whole = text("reduced", id, "[0]");
    if (folds_early(id)) return out_.line(whole, " = ", code_.combine(node, whole, part), ";");
    const std::string level = text("levels", id, "[level]");
    out_.unrolled("level", units_.levels);
    // Adding one to the count clears the bits that carry, and sets one.
    out_.line("if (((pieces & ~(pieces + 1u)) >> level & 1u) != 0u) ", part, " = ",
              code_.combine(node, level, part), ";");
    out_.line("if (((~pieces & (pieces + 1u)) >> level & 1u) != 0u) ", level, " = ", part, ";");
    out_.close();
  }

  void end_pieces(const std::vector<Id>& reductions) {
    std::vector<Parts> unshared;
    for (const Id id : reductions) {
      const std::string whole = text("reduced", id, "[0]");
      if (folds_early(id)) {
        out_.line(Statements::declare(term_type(id)), "parts", id, "[1];");
        out_.line("parts", id, "[0] = ", whole, ";");
        unshared.push_back({id, 1, units_.threads});
        continue;
      }
      out_.unrolled("level", units_.levels);
      out_.line("if ((pieces >> level & 1u) != 0u) ", whole, " = ",
                code_.combine(graph_[id], text("levels", id, "[level]"), whole), ";");
      out_.close();
    }
    exchange(unshared, units_.rows * units_.vectors, graph_, dialect_, code_, out_);
    for (const Parts& each : unshared)
      out_.line("reduced", each.reduction, "[0] = parts", each.reduction, "[0];");
  }

  /// The gradient of a column is loaded by element, though it is the same throughout a square. So
  /// a group's value may be computed in a loop inside its own, and is stored from there.
  Loop loop_of_end(Id id) const {
    const Node& node = graph_[id];
    if (node.op == Op::Raise) return loop_of(id);
    return node.op == Op::Store ? std::max(loop_of(id), loop_of(node.in[0])) : Loop::Element;
  }

  /// The nodes and the ends of a sweep that belong in one of its three loops.
  void print_loop(const Sweep& sweep, Loop loop) {
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (!sweep.needs[id] || loop_of(id) != loop) continue;
      if (std::ranges::count(sweep.takes, id) > 0) {
        out_.line(Statements::declare(node.type), code_.value(id), " = ", kept(id), ";");
      } else if (!node.scope.is_column()) {
        code_.print(id);
        if (std::ranges::count(sweep.keeps, id) > 0)
          out_.line(kept(id), " = ", code_.value(id), ";");
      } else {
        out_.line("if (", mover_.has_element(), ") ", column_sum(id), " = ",
                  code_.combine(node, column_sum(id), code_.term(node)), ";");
      }
    }
    for (const Id id : sweep.ends) {
      const Node& node = graph_[id];
      if (loop != loop_of_end(id)) continue;
      if (is_reduction(node.op)) {
        const std::string term = code_.term(node);
        out_.line("terms", id, "[j] = ", units_.has_whole_vectors ? term : masked(id, term), ";");
      } else if (node.op == Op::Raise) {
        const std::string is_there = loop == Loop::Unit ? "has_row[u]" : mover_.has_element();
        out_.line("if (", code_.value(node.in[2]), " && ", is_there, ") raised", id, " = true;");
      } else if (loop_of(id) != Loop::Element) {
        mover_.store_group(operand_of(id), code_.bits(node.in[0]), loop);
      } else if (is_store_of_words(id)) {
        packing(id).put(code_, out_);
      } else if (is_element_store(id)) {
        mover_.store_element(operand_of(id), code_.bits(node.in[0]));
      }
    }
  }

  bool is_element_store(Id id) const {
    return graph_[id].op == Op::Store && loop_of(id) == Loop::Element &&
           std::ranges::count(columns_, id) == 0;
  }

  bool is_store_of_words(Id id) const {
    return is_element_store(id) && mover_.has_words(operand_of(id));
  }
  Packing packing(Id store) const {
    return {program_, store, dialect_, mover_.words(operand_of(store))};
  }

  /// Whether one thread could store a group's value in place, while another is yet to load it.
  bool may_race() const {
    const auto has_groups = [&](Op op) {
      for (Id id = 0; id < graph_.size(); ++id) {
        if (graph_[id].op == op && graph_[id].scope.is_local()) return true;
      }
      return false;
    };
    return has_groups(Op::Load) && has_groups(Op::Store);
  }

  void store_words(const std::vector<Id>& stores) {
    for (const Id id : stores) mover_.store_words(operand_of(id));
  }

  void print_sweep(const Sweep& sweep, bool has_effects) {
    const int vector = program_.walk.vector;
    const std::vector<Id> reductions = has_effects ? std::vector<Id>() : sweep.ends;
    std::vector<Id> stores;
    std::ranges::copy_if(sweep.ends, std::back_inserter(stores),
                         [&](Id id) { return is_store_of_words(id); });
    if (has_effects && may_race()) out_.line("BARRIER();");
    for (const Id id : reductions) {
      out_.line(Statements::declare(term_type(id)), "parts", id, "[", units_.rows * units_.vectors,
                "];");
    }
    for (const Id id : sweep.keeps) {
      out_.line(Statements::declare(graph_[id].type), "kept", id, "[",
                units_.rows * units_.vectors * vector, "];");
    }
    for (const Id id : stores) mover_.declare_words(operand_of(id));
    // Between the vectors, the stores' branches would cost registers.
    const bool stores_last = is_tight();

    out_.unrolled("u", units_.rows);
    print_loop(sweep, Loop::Unit);
    out_.unrolled("r", units_.vectors);
    print_loop(sweep, Loop::Vector);
    for (const Id id : reductions)
      out_.line(Statements::declare(term_type(id)), "terms", id, "[", vector, "];");
    for (const Id id : stores) packing(id).begin(out_);
    out_.unrolled("j", vector);
    print_loop(sweep, Loop::Element);
    out_.close();
    for (const Id id : stores) packing(id).end(code_, out_);
    if (!stores_last) store_words(stores);
    for (const Id id : reductions) {
      const std::string terms = text("terms", id, "[0]");
      code_.fold(graph_[id], text("terms", id), vector);
      if (units_.has_whole_vectors) out_.line(terms, " = ", masked(id, terms), ";");
      const std::string part = text("parts", id, folds_early(id) ? "[u]" : by_vector());
      if (folds_early(id))
        out_.line("if (r > 0u) ", terms, " = ", code_.combine(graph_[id], part, terms), ";");
      out_.line(part, " = ", terms, ";");
    }
    out_.close(2);
    if (stores_last && !stores.empty()) {
      out_.unrolled("u", units_.rows);
      out_.unrolled("r", units_.vectors);
      store_words(stores);
      out_.close(2);
    }
    finish(reductions);
  }

  /// How many of a unit's vectors one group has. They go round the threads before `r` moves on.
  int64_t vectors_in(Id id) const {
    if (loop_of(id) == Loop::Unit) return int64_t{kWorkgroup} * kWorkgroup;
    return (int64_t{1} << std::min(graph_[id].scope.extents.width, units_.extents.width)) /
           program_.walk.vector;
  }

  /// From each thread's parts to every group's value in all of its threads.
  void finish(const std::vector<Id>& reductions) {
    std::vector<Parts> all;
    for (const Id id : reductions) {
      if (spans_pieces(id) && folds_early(id)) continue;
      all.push_back({id, units_.rows * (folds_early(id) ? 1 : units_.vectors),
                     static_cast<int>(std::min<int64_t>(vectors_in(id), units_.threads))});
    }
    exchange(all, units_.rows * units_.vectors, graph_, dialect_, code_, out_);

    for (const Id id : reductions) {
      const int each = folds_early(id) ? 1 : units_.vectors;
      const auto together =
          static_cast<int>(std::clamp<int64_t>(vectors_in(id) / units_.threads, 1, kWorkgroup));
      for (int u = 0; u < units_.rows; ++u) {
        for (int r = 0; r < each; r += together)
          code_.fold(graph_[id], text("parts", id), std::min(together, each - r), u * each + r);
      }
      if (spans_pieces(id)) {
        add_piece(id);
        continue;
      }
      const bool is_unit = loop_of(id) == Loop::Unit;
      const int count = units_.rows * (is_unit ? 1 : each);
      out_.line(Statements::declare(term_type(id)), "reduced", id, "[", count, "];");
      out_.unrolled("i", count);
      out_.line("reduced", id, "[i] = parts", id, "[",
                is_unit ? text("i * ", each, "u") : text("i - i % ", each, "u % ", together, "u"),
                "];");
      out_.close();
    }
  }

  const Program& program_;
  const Graph& graph_;
  const Units& units_;
  const Dialect& dialect_;
  Writer out_;
  Statements code_;
  GroupedMover mover_;
  std::vector<Id> raises_;
  /// The Stores of column sums.
  std::vector<Id> columns_;
};

}  // namespace

Source print_grouped(const Program& program, const Dialect& dialect) {
  return GroupedPrinter(program, dialect).print();
}

}  // namespace lanewise
