#include "backends/cpu/compiler.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "backends/cpu/detours.h"
#include "backends/cpu/fuse.h"
#include "backends/cpu/shortcut.h"
#include "core/text.h"
#include "ir/lower.h"

namespace lanewise::cpu {
namespace {

StepFunction named_step(Target target, const Graph& graph, const Node& node) {
  return node.op == Op::Call ? function_step(target, node)
                             : cast_step(target, cast_spec(graph, node));
}

class Compiler {
 public:
  Compiler(Program program, Target target) : target_(target) {
    routine_.program = std::move(program);
    shortcut_ = add_shortcut(routine_.program.graph);
    bytes_.resize(graph().size());
    holder_.resize(graph().size());
    std::iota(holder_.begin(), holder_.end(), 0);
    for (Id id = 0; id < graph().size(); ++id) {
      bytes_[id] = bytes_of(graph()[id].type);
    }
    if (shortcut_) {
      for (const auto& [simpler, sum] : shortcut_->stands_for) holder_[simpler] = sum;
    }
    fused_ = fuse(graph(), target);
  }

  Routine compile() {
    for (Id id = 0; id < graph().size(); ++id) add(id);
    if (shortcut_) add_fork(*shortcut_);
    routine_.registers = static_cast<int>(bytes_.size());
    assign_buffers();
    // Only now, so that both ways have their buffers.
    if (routine_.fork) set_unusual_steps_apart(*routine_.fork);
    choose_tile();
    return std::move(routine_);
  }

 private:
  using Tiles = Shortcut::Tiles;
  static constexpr int kToTheEnd = std::numeric_limits<int>::max();

  const Graph& graph() const { return routine_.program.graph; }
  bool is_uniform(Id id) const {
    return id < graph().size() && section_of(graph()[id]) == Section::Head;
  }

  bool is_reduction_lanes(Id id) const {
    return id < graph().size() && is_reduction(graph()[id].op);
  }

  Tiles tiles_of(Id id) const {
    return shortcut_ && id < graph().size() ? shortcut_->tiles[id] : Tiles::All;
  }

  /// The register that holds a node for a step.
  Id use(Id id) {
    std::vector<Routine::Buffered>& uniforms = routine_.uniforms;
    if (is_uniform(id) && std::ranges::count(uniforms, id, &Routine::Buffered::id) == 0) {
      uniforms.push_back({id, -1, bytes_[id]});
    }
    return holder_[id];
  }

  /// A register with a value for every element, which a step of its own fills.
  Id copy_of(Id source) {
    const int bytes = bytes_[source];
    const auto copy = static_cast<Id>(bytes_.size());
    bytes_.push_back(bytes);
    routine_.body.push_back({resize_step(target_, bytes, bytes), copy, {source}});
    return copy;
  }

  Id spread(Id id) { return is_uniform(id) ? copy_of(use(id)) : use(id); }

  void add(Id id) {
    if (tiles_of(id) == Tiles::None) return;
    const Node& node = graph()[id];
    const Section section = section_of(node);
    routine_.head_by_chunk |= node.op == Op::Chunk || node.op == Op::IndexHigh;
    if (section == Section::Head) return routine_.head.push_back(id);
    if (section == Section::Tail) return routine_.tail.push_back(id);
    const auto operand = static_cast<int>(node.imm);
    switch (node.op) {
      case Op::Code: routine_.code = id; break;
      case Op::IndexLow: routine_.index = id; break;
      case Op::Load: routine_.loads.push_back({{id, -1, bytes_[id]}, operand}); break;
      case Op::Store: add_store(use(node.in[0]), operand); break;
      case Op::Raise: routine_.raises.emplace_back(id, spread(node.in[2])); break;
      case Op::Sum:
      case Op::Largest:
        if (holder_[id] == id) {
          routine_.reductions.push_back({id, fold_for(target_, node.op, node.type)});
        }
        [[fallthrough]];
      default: add_step(id, section == Section::Table ? routine_.table : routine_.body);
    }
  }

  void add_store(Id value, int operand) {
    const auto stores_it = [&](const Routine::Transfer& store) { return store.from.id == value; };
    const bool has_step = std::ranges::count(routine_.body, value, &Step::out) > 0;
    if (!has_step || std::ranges::any_of(routine_.stores, stores_it)) value = copy_of(value);
    routine_.stores.push_back({{value, -1, bytes_[value]}, operand});
  }

  StepFunction lone_step(Id id) const {
    const Node& node = graph()[id];
    const Id first = node.in[0];
    if (is_named(node.op)) return named_step(target_, graph(), node);
    if (node.op == Op::Bitcast) return resize_step(target_, bytes_[first], bytes_[id]);
    const Op op = node.op == Op::Sum ? Op::Add : node.op == Op::Largest ? Op::Max : node.op;
    return primitive_step(target_, op, graph()[first].type, node.type);
  }

  void add_step(Id id, std::vector<Step>& steps) {
    const Node& node = graph()[id];
    if (fused_[id].is_inside) return;
    if (node.op == Op::Bitcast && bytes_[node.in[0]] == bytes_[id]) {
      holder_[id] = holder_[node.in[0]];
      return;
    }
    Step step{fused_[id].run != nullptr ? fused_[id].run : lone_step(id), id, fused_[id].inputs};
    for (Id& in : step.in) in = use(in);
    steps.push_back(std::move(step));
  }

  /// Orders the body: the shared steps, the test, a usual tile's, and an unusual one's.
  void add_fork(const Shortcut& shortcut) {
    std::vector<Step>& body = routine_.body;
    const auto verdict = static_cast<Id>(bytes_.size());
    bytes_.push_back(0);  // one predicate, which takes no room in the cache
    body.push_back({magnitude_test(target_, graph()[shortcut.subject].type),
                    verdict,
                    {use(shortcut.subject), use(shortcut.low), use(shortcut.high)}});
    const auto tiles = [&](const Step& step) { return tiles_of(step.out); };
    std::ranges::stable_sort(body, {}, tiles);
    routine_.fork = {static_cast<size_t>(std::ranges::count(body, Tiles::All, tiles))};
  }

  void set_unusual_steps_apart(Routine::Fork& fork) {
    std::vector<Step> usual;
    for (Step& step : routine_.body) {
      const bool is_unusual = tiles_of(step.out) == Tiles::Unusual;
      if (is_reduction_lanes(step.out)) step.out = holder_[step.out];
      (is_unusual ? fork.unusual : usual).push_back(std::move(step));
    }
    routine_.body = std::move(usual);
    for (Routine::Reduction& each : routine_.reductions) {
      each.is_seldom = std::ranges::count(routine_.body, each.node, &Step::out) == 0;
    }
  }

  std::vector<int> last_uses() const {
    std::vector<int> last(bytes_.size(), -1);
    for (int k = 0; const Step& step : routine_.body) {
      for (const Id in : step.in) last[in] = k;
      ++k;
    }
    for (const Step& step : routine_.table) last[step.out] = kToTheEnd;
    for (const auto& store : routine_.stores) last[store.from.id] = kToTheEnd;
    for (const auto& reduction : routine_.reductions) last[reduction.node] = kToTheEnd;
    for (const auto& raise : routine_.raises) last[raise.second] = kToTheEnd;
    if (routine_.code != kNone) last[routine_.code] = kToTheEnd;
    return last;
  }

  void assign_buffers() {
    std::vector<int> last = last_uses();
    std::vector<int> buffer(bytes_.size(), -1);
    std::vector<int> unused;
    const auto assign = [&](Id id) {
      if (id == kNone) return;
      if (unused.empty()) unused.push_back(routine_.buffers++);
      buffer[id] = unused.back();
      unused.pop_back();
      routine_.buffered.push_back({id, buffer[id], bytes_[id]});
    };
    assign(routine_.code);
    for (const Step& step : routine_.table) assign(step.out);
    assign(routine_.index);
    for (auto& load : routine_.loads) {
      assign(load.from.id);
      load.from.buffer = buffer[load.from.id];
    }
    for (int k = 0; const Step& step : routine_.body) {
      if (!is_reduction_lanes(step.out)) assign(step.out);
      for (const Id in : step.in) {
        const bool is_free = buffer[in] >= 0 && last[in] == k;
        if (is_free && std::ranges::count(unused, buffer[in]) == 0) unused.push_back(buffer[in]);
      }
      ++k;
    }
    for (auto& store : routine_.stores) {
      store.from.buffer = buffer[store.from.id];
      const std::vector<Step>& body = routine_.body;
      const auto step = std::ranges::find(body, store.from.id, &Step::out) - body.begin();
      for (const auto& load : routine_.loads) {
        if (last[load.from.id] > step) store.read_later.push_back(load.operand);
      }
    }
  }

  /// As large as leaves a tile's buffers in L1, which two hardware threads may share.
  void choose_tile() {
    constexpr size_t kBytes = 16 << 10;
    constexpr size_t kSmallest = 256;
    std::vector<int> widths(routine_.buffers);
    for (const auto& each : routine_.buffered) {
      if (each.id < graph().size() && section_of(graph()[each.id]) == Section::Table) continue;
      if (tiles_of(each.id) == Tiles::Unusual) continue;
      widths[each.buffer] = std::max(widths[each.buffer], each.bytes);
    }
    const size_t bytes = std::max(std::reduce(widths.begin(), widths.end()), 1);
    const size_t largest = routine_.reductions.empty() ? kSumChunk : kSumLanes;
    routine_.tile = std::clamp(std::bit_floor(kBytes / bytes), kSmallest, largest);
  }

  Target target_;
  Routine routine_;
  std::optional<Shortcut> shortcut_;
  // By register or node.
  std::vector<int> bytes_;
  std::vector<Id> holder_;
  std::vector<Fused> fused_;
};

}  // namespace

Program lowered_for(Target target, const Program& program) {
  Program result = program;
  result.graph = lower(with_detours(program.graph, target), [&](const Graph& lowered,
                                                                const Node& node) {
    if (node.op == Op::Cast && is_plain(cast_spec(lowered, node))) return true;
    // The head and the tail work on single values, and know only primitives.
    const Level coarsest = program.kind == Program::Kind::Grouped ? Level::Group : Level::Entry;
    const auto in_steps = [&](Id in) { return in != kNone && lowered[in].scope.level >= coarsest; };
    return std::ranges::any_of(node.in, in_steps) && named_step(target, lowered, node) != nullptr;
  });
  return result;
}

Routine compile_lowered(Program program, Target target) {
  return Compiler(std::move(program), target).compile();
}

std::string listing(const Program& program) {
  constexpr std::array kSections{"head ", "table", "body ", "tail "};
  const Graph graph = lowered_for(current_target(), program).graph;
  std::string lines;
  for (Id id = 0; id < graph.size(); ++id) {
    const bool is_group =
        program.kind == Program::Kind::Grouped && graph[id].scope.level == Level::Group;
    lines += text(is_group ? "group" : kSections[static_cast<int>(section_of(graph[id]))], " ",
                  describe(graph, id), "\n");
  }
  return lines;
}

}  // namespace lanewise::cpu
