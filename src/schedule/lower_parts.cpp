#include "schedule/lower_parts.h"

#include <map>

#include "trace/reductions.h"

namespace lanewise {
namespace {

/// A total over columns becomes one for each window, numbered below the next total's.
constexpr int kWindowBits = 12;

/// Thrown where a window has elements of two parts. These are its elements in one of them.
struct Straddle : std::exception {
  explicit Straddle(const Window& inside) : inside(inside) {}
  Window inside;
};

class Lowering {
 public:
  struct Piece {
    Window window;
    Id value;
  };

  explicit Lowering(Trace& trace) : trace_(trace), from_(trace.graph) {}

  /// Cuts a window until a node is one formula throughout each piece.
  std::vector<Piece> pieces_of(Id node, const Window& whole) {
    std::vector<Piece> pieces;
    for (std::vector<Window> pending{whole}; !pending.empty();) {
      const Window window = pending.back();
      pending.pop_back();
      try {
        pieces.push_back({window, at(node, window)});
      } catch (const Straddle& straddle) {
        pending.push_back(window.narrowed(straddle.inside));
        for (const Window& other : straddle.inside.others())
          pending.push_back(window.narrowed(other));
      }
    }
    std::ranges::sort(pieces, {}, &Piece::window);
    return pieces;
  }

  /// A node's elements in a window, as a node of the new graph.
  Id at(Id root, Window window = {}) {
    window = as_seen_by(root, window);
    const auto stops = [&](Id id) {
      return is_part(from_[id].op) || is_reduction(from_[id].op) ||
             as_seen_by(id, window) != window || made_.contains({id, window});
    };
    const auto emit = [&](Id id, const Node& node) {
      if (as_seen_by(id, window) != window) return at(id, window);
      if (const auto known = made_.find({id, window}); known != made_.end()) return known->second;
      const Id made = is_part(node.op)        ? through_part(from_[id], window)
                      : is_reduction(node.op) ? reduction(id, window)
                      : is_leaf(node.op)      ? leaf(node, window)
                                              : graph.add(node);
      return made_[{id, window}] = made;
    };
    return rewrite(from_, std::array{root}, emit, stops)[0];
  }

  Graph graph;

 private:
  /// What is the same along a row needs no window, and one element is broadcast.
  Window as_seen_by(Id id, const Window& window) const {
    if (from_[id].scope.spans_rows()) return {};
    return from_[id].width == 1 && window.whole != 1
               ? Window{1, 0, 0, window.count}.narrowed(Window::all(window.count))
               : window;
  }

  static void refuse_blocks(const Node& node, const Window& window) {
    if (node.scope.level == Level::Group && node.scope.extents.width != 0 && !window.is_all())
      refuse_blocks();
  }

  [[noreturn]] static void refuse_blocks() {
    fail<ValueError>("blocks cannot span the parts of a split or a concat; take the blocks of ",
                     "each part, or give the value to a second kernel");
  }

  Id leaf(Node node, const Window& window) {
    if (node.scope.spans_rows()) return graph.add(node);
    refuse_blocks(node, window);
    if (node.op == Op::Argument && node.width != window.whole) {
      fail<ValueError>(trace_.label(static_cast<int>(node.imm)), " is ", node.width,
                       " wide, but must be ", window.whole, " wide");
    }
    // A stage's own indices are those of a whole row.
    if (node.op == Op::Argument || !window.is_all())
      node.imm |= trace_.number_of(window) << kWindowShift;
    node.width = kAnyWidth;
    return graph.add(node);
  }

  Id through_part(const Node& node, const Window& window) {
    const Window own = trace_.windows[node.imm];
    if (node.op == Op::Part) return at(node.in[0], own.narrowed(window));
    const Window inside = window.overlap(own);
    if (inside.count == 0) return at(node.in[0], window);
    if (inside.count == window.count) return at(node.in[1], window.within(own));
    throw Straddle(inside);
  }

  Id reduce(const Node& like, Id x, Domain from, Scope to, uint64_t number = 0) {
    return graph.add({like.op, like.type, {x, each_of(graph, from), kNone}, number, to});
  }

  Id reduction(Id id, const Window& window) {
    const Node& node = from_[id];
    const Node& each = from_[node.in[1]];
    const uint64_t number = node.scope.per_item ? 0 : node.imm << kWindowBits;
    if (node.scope.spans_rows()) return along_rows(node, number);

    refuse_blocks(node, window);
    try {
      const Id terms = at(node.in[0], window);
      const uint64_t own = node.scope.per_item ? 0 : windows_summed_[id]++;
      if (own >> kWindowBits != 0) fail<ValueError>("has too many parts");
      return reduce(node, terms, {each.scope, window.count}, node.scope, number + own);
    } catch (const Straddle&) {
      if (node.scope.extents.width != 0) refuse_blocks();
      throw;
    }
  }

  /// The pieces of a row are reduced one by one, and those values are joined in order.
  Id along_rows(const Node& node, uint64_t number) {
    const Node& each = from_[node.in[1]];
    const std::vector<Piece> pieces = pieces_of(node.in[0], Window::all(each.width));
    if (pieces.size() == 1)
      return reduce(node, pieces[0].value, {each.scope, each.width}, node.scope, number);

    const Scope joined = node.scope.is_scalar() ? Scope::item() : Scope::group(Extents::row());
    Id all = kNone;
    for (const auto& [window, value] : pieces) {
      const Id own = reduce(node, value, {each.scope, window.count}, joined);
      all = all == kNone          ? own
            : node.op == Op::Sum  ? graph.add(Op::Add, node.type, all, own)
            : is_float(node.type) ? graph.add({Op::Call,
                                               node.type,
                                               {all, own, kNone},
                                               static_cast<uint64_t>(Function::maximum)})
                                  : graph.add(Op::Max, node.type, all, own);
    }
    return node.scope == joined ? all : reduce(node, all, {joined}, node.scope, number);
  }

  Trace& trace_;
  const Graph& from_;
  std::map<std::pair<Id, Window>, Id> made_;
  /// By total over columns.
  std::map<Id, uint64_t> windows_summed_;
};

}  // namespace

void lower_parts(Trace& trace, std::vector<Sink>& sinks) {
  Lowering lowering(trace);
  std::vector<Effect> effects;
  std::vector<Sink> pieces;
  for (size_t k = 0; k < sinks.size(); ++k) {
    const Effect& effect = trace.effects[k];
    const Id Effect::*const varying = effect.is_flag ? &Effect::condition : &Effect::value;
    for (const auto& [window, node] : lowering.pieces_of(effect.*varying, sinks[k].window)) {
      effects.push_back({effect.slot, effect.is_flag ? lowering.at(effect.value) : node,
                         effect.is_flag ? node : lowering.at(effect.condition), effect.is_flag});
      pieces.emplace_back(sinks[k]).window = window;
    }
  }
  for (Requirement& each : trace.requirements) {
    each.condition = lowering.at(each.condition);
    each.subject = lowering.at(each.subject);
  }
  if (trace.skip != kNone) trace.skip = lowering.at(trace.skip);
  // Other signatures may need the totals that this one does not.
  for (Id id = 0; id < trace.graph.size(); ++id) {
    if (is_reduction(trace.graph[id].op) && trace.graph[id].scope == Scope::call()) lowering.at(id);
  }
  trace.graph = std::move(lowering.graph);
  trace.effects = std::move(effects);
  sinks = std::move(pieces);
}

}  // namespace lanewise
