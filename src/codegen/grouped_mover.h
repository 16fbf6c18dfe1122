// Prints how a grouped program's threads find, load and store their elements.
#pragma once

#include <string>
#include <vector>

#include "codegen/addressing.h"

namespace lanewise {

/// A thread holds Units::rows units, counted by `u`; of each, Units::vectors vectors, counted by
/// `r`; and of each vector Walk::vector elements, counted by `j`. Vector `r` of thread `lane` is
/// number `r * threads + lane` of its unit, so neighbouring threads move neighbouring memory.
///
/// Threads without elements run along, since there are barriers to meet. They load zeros.
class GroupedMover {
 public:
  /// The loop in which a value of some scope is computed.
  enum class Loop : uint8_t { None, Unit, Vector, Element };

  GroupedMover(const Program& program, Writer& out);

  Loop loop_of(Scope scope) const;

  /// Once: the thread's task, which starts at column `x0` and row `y0` of its plane.
  void find_task();
  /// The condition of the loop over a band, whose counter is `row`.
  std::string has_turn() const;
  /// Within that loop: where the thread's units lie.
  void place_units();
  /// For the piece of a unit that starts at its element `start`: where the thread's vectors lie.
  void place_vectors(std::string_view start);
  /// The elements of a unit.
  std::string unit_length() const;

  void load(const std::vector<int>& operands);
  /// Before and within the loop over a band: gives this turn what the last one has loaded of these
  /// operands, and loads the next one's.
  void begin_early_loads(const std::vector<int>& operands);
  void load_early(const std::vector<int>& operands);
  /// Makes the compiler drop what it has computed from these operands' words.
  void forget(const std::vector<int>& operands);
  /// Before, within and after the loop over a band: asks the cache for what the next step will
  /// load.
  void begin_prefetches(const std::vector<int>& operands, bool by_loading);
  void prefetch();
  void end_prefetches();
  /// What is loaded once for each unit, and what once for all the rows of a band.
  bool is_per_unit(int operand) const;
  bool is_repeated(int operand) const { return access(operand) == Access::Repeated; }

  // Within the loops.
  std::string has_element() const;
  /// The same, whether or not the unit's row is there.
  std::string has_column() const { return reach("true").has_element; }
  std::string loaded(int operand) const;
  std::string offset(int operand) const;

  void store_group(int operand, std::string_view bits, Loop within);
  /// An operand's elements are either gathered in words and stored by vector, or one by one.
  bool has_words(int operand) const { return is_packed(operand) || is_nibble(operand); }
  void declare_words(int operand) { declare(operand, "out"); }
  std::string words(int operand) const { return array(operand, "out"); }
  void store_words(int operand);
  void store_element(int operand, std::string_view bits);

  /// Between a band's row of partial sums and `array`, whose elements have this type.
  void load_band(int operand, std::string_view array, DType type);
  void store_band(int operand, std::string_view array, DType type);

 private:
  /// Which of the loops' counters an operand is addressed by, and whether the thread has that.
  struct Reach {
    std::string has_vector;
    std::string has_element;
  };

  Access access(int operand) const { return program_.walk.access[operand]; }
  bool is_packed(int operand) const {
    return access(operand) == Access::Vector || is_repeated(operand);
  }
  bool is_nibble(int operand) const { return program_.operands[operand].is_nibble(); }
  /// Whether its task is the only one of its workgroup.
  bool is_alone() const { return units_.threads == kWorkgroup; }
  bool is_square() const { return units_.extents.height != 0; }
  std::string index(std::string_view value) const {
    return text("TO(", index_type(program_.walk), ", ", value, ")");
  }
  Reach reach(std::string_view has_row) const;
  Reach reach(int operand) const { return reach(is_repeated(operand) ? "true" : "has_row[u]"); }
  std::string offset(int operand, std::string_view column) const;
  std::string address(int operand, std::string_view column) const;
  std::string band_address(int operand, std::string_view column) const;
  std::string element_address(int operand) const;
  std::string array(int operand, std::string_view name = "in") const;
  int count_vectors(int operand) const;
  void declare(int operand, std::string_view name);
  int open_loops(int operand);
  void for_each_word(int operand, std::string_view statement);
  void load_elements(int operand);
  void load_vectors(int operand);
  void store_nibbles(int operand);

  const Program& program_;
  const Units& units_;
  Writer& out_;
  /// The column of element `j`.
  std::string column_;
  std::vector<int> prefetched_;
  bool prefetches_by_loading_ = false;
};

}  // namespace lanewise
