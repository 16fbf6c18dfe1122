#include "plan/workload.h"

#include <algorithm>

namespace lanewise {

Workload::Workload(const Stage& stage) {
  constexpr int kMuchArithmetic = 48;
  const Graph& graph = stage.program.graph;
  int element_nodes = 0;
  int widest_store = 0;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.scope == Scope::element()) {
      ++element_nodes;
      if (node.op == Op::Store) widest_store = std::max(widest_store, size_of(node.type));
    } else if (node.scope.is_local()) {
      const int width = node.scope.extents.width;
      narrowest_block = std::min(narrowest_block, width);
      // Longer ones are the unit itself, or are only loaded and may reach beyond it.
      if (width <= kShortRun) widest_run = std::max(widest_run, width);
    } else if (node.scope.is_column() && is_reduction(node.op)) {
      column_words += size_of(node.type) / 4;
    }
  }
  has_much_arithmetic = element_nodes >= kMuchArithmetic;
  has_only_runs = widest_run > 0 && stage.unit == Extents() && !stage.has_columns;
  only_quantizes = has_only_runs && !has_much_arithmetic && widest_store == 1;
}

}  // namespace lanewise
