#include "schedule/stage_builder.h"

#include "core/nibbles.h"
#include "ir/convert.h"
#include "ir/lower.h"
#include "ir/machine_type.h"

namespace lanewise {

using Kind = Program::Kind;

namespace {

/// A part of a row of nibbles must start at a byte. One that is written must own its bytes.
void check_nibbles(const Trace& trace, int slot, const Window& part, bool is_written) {
  const bool ends_whole = part.count % 2 == 0 || part.start + part.count == part.whole;
  const bool owns_bytes = (part.step == 1 || part.count <= 1) && ends_whole;
  if (part.is_all() || (part.start % 2 == 0 && (owns_bytes || !is_written))) return;
  fail<ValueError>(trace.label(slot), " is float4_e2m1fn, so a part of its rows cannot start or ",
                   "end inside a byte");
}

}  // namespace

bool holds(Extents unit, Extents group) {
  return group == unit || (is_short_run(group) && (unit.height == 0 || group.width <= unit.width));
}

Handover::Handover(Trace& trace, Variant variant, bool has_prologue)
    : trace(trace), variant(variant), has_prologue(has_prologue), rounds_(trace.graph.size()) {
  for (Id id = 0; id < trace.graph.size(); ++id) {
    const Node& node = trace.graph[id];
    for (const Id in : node.in) rounds_[id] = std::max(rounds_[id], in == kNone ? 0 : rounds_[in]);
    if (!is_reduction(node.op) || node.scope.per_item) continue;
    rounds_[id] = 1 + (variant == Variant::Lockstep ? static_cast<int>(node.imm) : rounds_[id]);
  }
}

int Handover::round_of_terms(Id reduction) const {
  return rounds_[reduction] - (trace.graph[reduction].scope.per_item ? 0 : 1);
}

Buffer Handover::terms_of(Id reduction) const {
  const Node& node = trace.graph[reduction];
  const Scope from = trace.graph[node.in[1]].scope;
  const auto holds = from != Scope::element() ? Buffer::Holds::Parts
                     : node.scope.is_scalar() ? Buffer::Holds::Chunks
                                              : Buffer::Holds::Bands;
  Buffer buffer{holds, node.type, node.op, from, node.scope};
  buffer.width = trace.graph[node.in[1]].width;
  if (!node.scope.per_item) {
    buffer.total = static_cast<int>(node.imm);
    buffer.round = round_of_terms(reduction);
  }
  return buffer;
}

int Handover::buffer_for(Sink::Kind kind, Id reduction) {
  const int index = find_or_add(owners_, {reduction, kind});
  if (std::cmp_less(index, buffers.size())) return index;
  Buffer& buffer = buffers.emplace_back(reduction == kNone ? Buffer{Buffer::Holds::Carried}
                                                           : terms_of(reduction));
  if (kind == Sink::Kind::Reduced) buffer.holds = Buffer::Holds::Values;
  return index;
}

int Handover::carried_buffer() { return buffer_for(Sink::Kind::Value, kNone); }

int Handover::request(Sink::Kind kind, Id reduction) {
  const Buffer terms = terms_of(reduction);
  const Scope domain = kind == Sink::Kind::Terms ? terms.from : terms.to;
  find_or_add(pending, {.kind = kind,
                        .node = reduction,
                        .domain = domain,
                        .round = round_of_terms(reduction),
                        .window = Window::all(terms.width)});
  return buffer_for(kind, reduction);
}

StageBuilder::StageBuilder(Handover& handover, Stage stage, Id folded)
    : handover_(handover),
      traced_(handover.trace.graph),
      stage_(std::move(stage)),
      folded_(folded),
      copies_(traced_.size(), kNone) {
  // Scalars are written under a condition each, and elements are skipped all together.
  const Id skip = handover.trace.skip;
  if (skip != kNone && (kind() == Kind::Flat || kind() == Kind::Grouped)) {
    graph_.add(Op::Skip, DType::Bool, copy(skip));
  }
}

bool StageBuilder::computes(Id reduction) const {
  const Scope scope = traced_[reduction].scope;
  if (folded_ == kNone) {
    return kind() == Kind::Grouped && scope.is_local() && holds(stage_.unit, scope.extents) &&
           traced_[traced_[reduction].in[1]].width == stage_.width;
  }
  // Reductions fold side by side if they have as many terms. Other signatures add theirs to a
  // total, so that is sure only where all have the same schedule.
  if (handover_.variant == Variant::Lockstep && scope == Scope::call()) return reduction == folded_;
  const Buffer own = handover_.terms_of(folded_);
  const Buffer other = handover_.terms_of(reduction);
  return own.from == other.from && own.to == other.to && own.width == other.width;
}

Id StageBuilder::field(Field source) {
  return graph_.leaf(Op::Field, DType::UInt64, find_or_add(fields_, source));
}

uint64_t StageBuilder::operand(Field source, int bits, Scope scope) {
  const int index = find_or_add(operands_, source);
  stage_.program.operands.resize(operands_.size(), {bits, scope.extents});
  return index;
}

Scope StageBuilder::local(Scope scope) const {
  if (kind() != Kind::Grouped) return Scope::element();
  // A fold of columns has a row for each column, which holds that column's terms.
  if (folded_ != kNone) return scope.is_column() ? Scope::group(Extents::row()) : Scope::element();
  // Down a whole axis an operand merely broadcasts, but it must not cut a square's value into runs.
  const auto [width, height, outer] = scope.extents;
  const uint8_t tallest = handover_.trace.has_squares ? Extents::kLargestBlock : 0;
  return Scope::group({width, height == Extents::kWhole ? tallest : height});
}

Id StageBuilder::load(Field source, DType type, Scope scope) {
  scope = local(scope);
  return graph_.leaf(Op::Load, type, operand(source, detail::facts_of(type).bits, scope), scope);
}

void StageBuilder::store(Field target, Id value, Scope domain) {
  const DType type = graph_[value].type;
  domain = local(domain);
  graph_.add({Op::Store,
              type,
              {value, kNone, kNone},
              operand(target, detail::facts_of(type).bits, domain),
              domain});
}

Id StageBuilder::address_of(int slot, bool per_item) {
  if (per_item) return field({Source::Slot, slot});
  // The host takes a tensor's address as it takes a number.
  return from_host(
      traced_.leaf(Op::Argument, DType::UInt64, kAddressOf | slot, Scope::host(false)));
}

Id StageBuilder::read(Id address, DType type) {
  if (!is_nibble(type)) return graph_.add(Op::Read, type, address);
  const Id byte = to_word(graph_, graph_.add(Op::Read, DType::UInt8, address));
  const Id mask = graph_.constant(DType::UInt32, element_mask(type));
  return from_word(graph_, graph_.add(Op::And, DType::UInt32, byte, mask), type);
}

void StageBuilder::write(Id address, Id value) {
  graph_.add(Op::Write, graph_[value].type, address, value, graph_.constant(DType::Bool, 1));
}

void StageBuilder::add(const Sink& sink) {
  if (sink.kind == Sink::Kind::Terms) return add_terms(sink.node);
  const Id value = copy(sink.node);
  if (sink.kind == Sink::Kind::Reduced) {
    const Field buffer{Source::Buffer, handover_.buffer_for(sink.kind, sink.node)};
    return sink.domain.is_scalar() ? write(field(buffer), value)
                                   : store(buffer, value, sink.domain);
  }
  if (is_nibble(graph_[value].type)) {
    if (sink.domain.is_scalar() || sink.domain.is_column()) {
      fail<TypeError>(handover_.trace.label(sink.slot),
                      " is float4_e2m1fn, so it cannot take a scalar or a column's value");
    }
    check_nibbles(handover_.trace, sink.slot, sink.window, true);
  }
  if (!sink.domain.is_scalar() && sink.kind == Sink::Kind::Value) {
    return store({Source::Slot, sink.slot, sink.window}, value, sink.domain);
  }
  const Trace& trace = handover_.trace;
  const bool per_item =
      trace.is_scalar(sink.slot) ? trace.types[sink.slot].per_item : sink.domain.per_item;
  const Id address = address_of(sink.slot, per_item);
  const Id condition = copy(sink.condition);
  const DType type = graph_[value].type;
  if (sink.domain.is_scalar()) {
    graph_.add(Op::Write, type, address, value, condition);
  } else {
    graph_.add({Op::Raise, type, {address, value, condition}, 0, local(sink.domain)});
  }
}

void StageBuilder::add_terms(Id reduction) {
  const Node node = traced_[reduction];
  const int index = handover_.buffer_for(Sink::Kind::Terms, reduction);
  const Buffer buffer = handover_.buffers[index];
  const Field target{Source::Buffer, index};
  const Id term = copy(node.in[0]);
  const auto reduced_to = [&](Scope scope) {
    return graph_.add({node.op, node.type, {term, kNone, kNone}, 0, scope});
  };
  if (buffer.holds == Buffer::Holds::Parts) {
    return buffer.from.is_scalar() ? write(field(target), term) : store(target, term, buffer.from);
  }
  if (buffer.holds == Buffer::Holds::Bands) {
    return store(target, reduced_to(buffer.to), Scope::element());
  }
  const Id chunk =
      graph_.add(Op::Convert, DType::UInt64, graph_.leaf(Op::Chunk, DType::UInt32, 0, kChunkScope));
  const Id offset = graph_.add(Op::Mul, DType::UInt64, chunk, word(size_of(node.type)));
  write(graph_.add(Op::Add, DType::UInt64, field(target), offset), reduced_to(kChunkScope));
}

void StageBuilder::write_carried() {
  for (int k = 0; std::cmp_less(k, handover_.carried.size()); ++k) {
    const Id bits = to_word(graph_, copy(handover_.carried[k]));
    write(carried_address(k), bits);
  }
}

Id StageBuilder::from_host(Id id) {
  const Id bits = graph_.leaf(Op::HostWord, DType::UInt64, find_or_add(handover_.words, id));
  return from_word(graph_, bits, traced_[id].type);
}

Id StageBuilder::carried_address(int index) {
  const Id first = field({Source::Buffer, handover_.carried_buffer()});
  return graph_.add(Op::Add, DType::UInt64, first, word(index * sizeof(uint64_t)));
}

Id StageBuilder::index_from(Field source) {
  return graph_.leaf(Op::Offset, DType::UInt64, operand(source, 0, Scope::element()));
}

Id StageBuilder::reduction(Id id, const Node& node) {
  if (!computes(id)) {
    const Field buffer{Source::Buffer, handover_.request(Sink::Kind::Reduced, id)};
    return node.scope.is_scalar() ? graph_.add(Op::Read, node.type, field(buffer))
                                  : load(buffer, node.type, node.scope);
  }
  if (folded_ == kNone)
    return graph_.add({node.op, node.type, {node.in[0], kNone, kNone}, 0, node.scope});
  stage_.folds = handover_.request(Sink::Kind::Terms, id);
  const Id terms = load({Source::Buffer, stage_.folds}, node.type, Scope::element());
  const Scope scope = kind() == Kind::Grouped ? local(node.scope) : kChunkScope;
  return graph_.add({node.op, node.type, {terms, kNone, kNone}, 0, scope});
}

Id StageBuilder::leaf(const Node& node) {
  if (node.op == Op::Constant) return graph_.add(node);
  const auto imm = static_cast<int>(node.imm);
  const Window window = handover_.trace.windows[node.imm >> kWindowShift];
  switch (node.op) {
    case Op::Position: return from_word(graph_, field({Source::Position}), node.type);
    case Op::Size: return from_word(graph_, field({Source::Size, imm}), node.type);
    case Op::Index:
      return from_word(
          graph_,
          index_from({imm == kLinear ? Source::LinearIndex : Source::AxisIndex, imm, window}),
          node.type);
    case Op::IndexLow:
    case Op::IndexHigh: {
      const bool is_high = node.op == Op::IndexHigh;
      if (kind() == Kind::Flat)
        return graph_.leaf(node.op, node.type, 0, is_high ? kChunkScope : Scope());
      const Id half =
          graph_.add(Op::Shr, DType::UInt64, index_from({Source::MemoryIndex, 0, window}),
                     word(is_high ? 32 : 0));
      return from_word(graph_, half, node.type);
    }
    case Op::Argument:
      find_or_add(reads, {Source::Slot, imm, window});
      if (node.scope.is_scalar()) return read(address_of(imm, node.scope.per_item), node.type);
      if (is_nibble(node.type)) check_nibbles(handover_.trace, imm, window, false);
      return load({Source::Slot, imm, window}, node.type, node.scope);
    default: return graph_.add(node);
  }
}

bool StageBuilder::is_on_host(Id id) const { return traced_[id].scope.level == Level::Host; }

bool StageBuilder::is_carried(Id id) const {
  const Node& node = traced_[id];
  return handover_.has_prologue && stage_.round != Stage::kPrologue && node.depth == 0 &&
         (node.scope == Scope::call() || node.scope == Scope::item());
}

Id StageBuilder::copy(Id root) {
  const auto stops = [&](Id id) {
    const bool is_fetched = is_reduction(traced_[id].op) && (folded_ != kNone || !computes(id));
    return copies_[id] != kNone || is_on_host(id) || is_carried(id) || is_fetched;
  };
  const auto emit = [&](Id id, const Node& node) {
    if (is_on_host(id)) return from_host(id);
    if (is_carried(id)) {
      const Id place = carried_address(find_or_add(handover_.carried, id));
      return from_word(graph_, graph_.add(Op::Read, word_type(node.type), place), node.type);
    }
    if (is_reduction(node.op)) return reduction(id, node);
    return is_leaf(node.op) ? leaf(node) : graph_.add(node);
  };
  const auto once = [&](Id id, const Node& node) {
    return copies_[id] != kNone ? copies_[id] : copies_[id] = emit(id, node);
  };
  return rewrite(traced_, std::array{root}, once, stops)[0];
}

std::optional<Stage> StageBuilder::finish() {
  if (graph_.effects().empty()) return {};
  Program& program = stage_.program;
  // The operands' addresses go first.
  rewrite(graph_, graph_.effects(), [&](Id, Node node) {
    node.imm += node.op == Op::Field ? operands_.size() : 0;
    return program.graph.add(node);
  });
  if (kind() == Kind::Flat) program.graph = tabulate(program.graph);
  stage_.fields = operands_;
  stage_.fields.insert(stage_.fields.end(), fields_.begin(), fields_.end());
  program.fields = static_cast<int>(stage_.fields.size());
  return std::move(stage_);
}

}  // namespace lanewise
