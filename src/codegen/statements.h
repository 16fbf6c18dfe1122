// What all printers share: a graph's nodes as statements of C, and the kernel around them.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "codegen/dialect.h"
#include "codegen/writer.h"

namespace lanewise {

/// Node 7 becomes a variable, such as `EXACT f32 v7 = v5 * v6;`. A constant is written in place.
class Statements {
 public:
  /// Gives the expression for a leaf or a reduction, which depends on how the elements are walked.
  using Fetch = std::function<std::string(Id)>;

  /// `graph` has been lowered.
  Statements(const Graph& graph, const Dialect& dialect, Writer& out, Fetch fetch);

  std::string value(Id id) const;
  /// The same as a u32 or a u64.
  std::string bits(Id id) const;
  /// The opening of a declaration, such as "EXACT f32 ".
  static std::string declare(DType type);

  /// Prints a value, a Skip or a Write. A value that only a seldom taken branch needs is left to
  /// that branch.
  void print(Id id);
  /// Whether `print` gives it a variable.
  bool is_always_computed(Id id) const { return always_[id]; }
  /// The store of a Write or a Raise.
  std::string write(const Node& node) const;

  /// Integers are reduced as unsigned, so that they wrap.
  static DType term_type(const Node& reduction);
  std::string term(const Node& reduction) const;
  /// Two of a reduction's terms as one. An addition is corrected like any other.
  std::string combine(const Node& reduction, std::string_view a, std::string_view b);
  /// Leaves in `array[first]` the balanced tree over `count` neighbours.
  void fold(const Node& reduction, std::string_view array, int count, int first = 0);

  /// Declares a workgroup's array of at least this size.
  void share(std::string_view type, const std::string& name, int count);
  void define(const std::string& name, std::string definition);

  /// The whole kernel, whose workgroups take `chunk` elements each.
  Source finish(const Program& program, int64_t chunk) const;

 private:
  std::string compute(Id id);
  void print_value(Id id);

  const Graph& graph_;
  const Dialect& dialect_;
  Writer& out_;
  Fetch fetch_;
  /// False for the nodes that are needed only within branches.
  std::vector<bool> always_;
  std::map<std::string, std::string> helpers_;
  std::map<std::string, std::pair<std::string, int>> shared_;
};

/// The graph in the primitives and the named nodes that a device runs right.
Graph lower_for(const Graph& graph, const Dialect& dialect);

}  // namespace lanewise
