#include "plan/dispatch.h"

#include <algorithm>
#include <limits>

#include "codegen/flaws.h"
#include "core/lock.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "plan/general.h"
#include "plan/units.h"

namespace lanewise {
namespace {

using Kind = Program::Kind;
using Source = Field::Source;

[[noreturn]] void refuse_float64(const Arguments& arguments) {
  const std::string lack = text(", but ", arguments.device(), " has no float64 arithmetic");
  for (int slot = 0; slot < arguments.given(); ++slot) {
    for (size_t i = 0; !arguments.is_new(slot) && i < arguments[slot].size(); ++i) {
      const View view = arguments[slot][i].view;
      if (!view.present() || view.dtype != DType::Float64) continue;
      arguments.fail<TypeError>(arguments.entry_label(slot, i), " is float64", lack);
    }
  }
  arguments.fail<TypeError>("computes in float64", lack);
}

/// A thread has both halves of a byte if it takes several elements, or if a row has but one value.
void refuse_shared_bytes(const Arguments& arguments, const Stage& stage, int vector, int64_t width,
                         size_t position) {
  const Graph& graph = stage.program.graph;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op != Op::Store || !is_nibble(node.type)) continue;
    const bool by_element = node.scope == Scope::element();
    if ((by_element && vector > 1) || node.scope.extents.count_along(0, width) <= 1) continue;
    arguments.fail<ValueError>(arguments.label(stage.fields[node.imm].index, position),
                               " is float4_e2m1fn, so ",
                               by_element ? "a block must be at least two elements wide"
                                          : "it cannot take a value for each block of a row");
  }
}

}  // namespace

void Dispatch::add(const Arguments& arguments, const Item& item, size_t set, Layout layout,
                   std::span<const Part> parts) {
  const std::vector<OperandFormat>& operands = stage_->program.operands;
  for (size_t k = 0; k < stage_->fields.size(); ++k) {
    const auto& [source, index, window] = stage_->fields[k];
    uint64_t offset = 0;
    if (k < layout.starts.size()) {
      const int64_t start = layout.starts[k];
      offset = operands[k].is_nibble() ? start / 2 : start * std::max(operands[k].bytes(), 1);
    }
    if (source == Source::Buffer) offset = parts[index].offset;
    if (source == Source::Position) offset = item.position;
    if (source == Source::Size) offset = item.shape.axis(index);
    // A result of each tensor is one vector, with an element for each.
    const bool is_result =
        source == Source::Slot && k >= operands.size() && index >= arguments.first_result();
    if (is_result && batch_->schedule->results[index - arguments.first_result()].like < 0) {
      const View vector = arguments[index][0].view;
      offset = item.position * vector.strides[0] * size_of(vector.dtype);
    }
    offsets_.push_back(offset);
  }
  entries_.push_back({item.position, set});
  layouts_.push_back(std::move(layout));
}

Program Dispatch::program(Walk walk) const {
  Program program = stage_->program;
  program.walk = std::move(walk);
  return program;
}

/// Null if it has not been compiled.
std::shared_ptr<const Executable> Dispatch::find(const Runtime& runtime, Walk walk) const {
  runtime.simplify(walk);
  const std::scoped_lock lock(setup_mutex());
  const auto known = stage_->compiled.find({&runtime, walk});
  return known == stage_->compiled.end() ? nullptr : known->second;
}

std::shared_ptr<const Executable> Dispatch::compile(const Arguments& arguments, Runtime& runtime,
                                                    Walk walk) const {
  std::shared_ptr<const Executable> executable = find(runtime, walk);
  if (executable != nullptr) return executable;
  runtime.simplify(walk);
  try {
    executable = runtime.compile(program(walk));
  } catch (const NeedsFloat64&) {
    refuse_float64(arguments);
  } catch (const ValueError& error) {
    arguments.fail<ValueError>(error.what());
  }
  const std::scoped_lock lock(setup_mutex());
  auto& compiled = stage_->compiled;
  std::erase_if(compiled, [](const auto& entry) { return entry.first.first->is_closed(); });
  return compiled[{&runtime, walk}] = executable;
}

void Dispatch::compile_ahead(const Arguments& arguments, Runtime& runtime) const {
  if (walk_.is_general) compile(arguments, runtime, tuned_);
  if (const std::optional<Walk> general = general_walk(*stage_))
    compile(arguments, runtime, *general);
}

/// Takes the general walk, if that has been compiled ahead and suits the items. Null otherwise.
std::shared_ptr<const Executable> Dispatch::take_general(const Runtime& runtime, int64_t elements) {
  const std::scoped_lock lock(setup_mutex());
  const auto general = std::ranges::find_if(stage_->compiled, [&](const auto& entry) {
    return entry.first.first == &runtime && entry.first.second.is_general;
  });
  if (general == stage_->compiled.end() || !suits_general_walk(*stage_, layouts_, elements))
    return nullptr;
  tuned_ = std::exchange(walk_, general->first.second);
  return general->second;
}

void Dispatch::write_layout(const Program& format, size_t item) {
  const Layout& layout = layouts_[item];
  uint64_t* words = item_words(item);
  for (int d = 0; d < walk_.rank; ++d) {
    // A dense item among strided ones has one dimension. Those past an item's own have size 1.
    const bool own = d < layout.rank();
    const int64_t size = own ? layout.sizes[d] : d == 0 ? layout.count : 1;
    words[format.size_word(d)] = size;
    words[format.divider_word(d)] = divider_for(size);
    for (int k = 0; std::cmp_less(k, walk_.access.size()); ++k) {
      if (walk_.access[k] == Access::Dense) continue;
      words[format.stride_word(k, d)] = own ? layout.strides[d][k] : d == 0 ? 1 : 0;
    }
  }
}

uint64_t Dispatch::write_item(const Program& format, size_t item) {
  const Layout& layout = layouts_[item];
  uint64_t* const words = item_words(item);
  words[Program::kCountWord] = layout.count;
  write_layout(format, item);
  if (format.kind == Kind::Grouped) {
    const Tasks tasks(walk_.units, layout);
    words[Program::kCountWord] = tasks.count;
    const std::array<uint64_t, static_cast<size_t>(Program::Cut::Words)> cut{
        static_cast<uint64_t>(layout.height),
        static_cast<uint64_t>(layout.planes),
        static_cast<uint64_t>(tasks.band),
        static_cast<uint64_t>(tasks.across),
        divider_for(tasks.across),
        static_cast<uint64_t>(tasks.down),
        divider_for(tasks.down)};
    std::ranges::copy(cut, words + format.cut_word(Program::Cut::Height));
    return pieces(tasks.count, kWorkgroup / walk_.units.threads);
  }
  if (format.kind != Kind::Flat) return 1;
  if (!walk_.in_patches) return pieces(layout.count, executable_->chunk);
  const Recycled<int64_t>& sizes = layout.sizes;
  return pieces(sizes[0], kPatchSide) * pieces(sizes[1], kPatchSide) *
         (layout.count / sizes[0] / sizes[1]);
}

Launch Dispatch::prepare(const Arguments& arguments, Runtime& runtime, int64_t elements) {
  const Program& own = stage_->program;
  walk_ = own.kind == Kind::Grouped ? choose_units(*stage_, layouts_, size_class_)
                                    : choose_walk(own, layouts_);
  if (std::ranges::any_of(own.operands, &OperandFormat::is_nibble)) {
    for (size_t item = 0; item < entries_.size(); ++item) {
      refuse_shared_bytes(arguments, *stage_, walk_.vector, layouts_[item].sizes[0],
                          entries_[item].position);
    }
  }
  walk_.single = entries_.size() == 1;
  executable_ = find(runtime, walk_);
  if (executable_ == nullptr) executable_ = take_general(runtime, elements);
  if (executable_ == nullptr) executable_ = compile(arguments, runtime, walk_);

  const Program format{own.kind, {}, {}, own.fields, own.host_words, walk_};
  item_size_ = format.item_words();
  const size_t first_set = entries_.size() * (1 + item_size_);
  const size_t words = first_set + (entries_.back().set + 1 - entries_[0].set) * own.host_words;
  if (words > std::numeric_limits<int32_t>::max()) {
    arguments.fail<ValueError>("has more tensors and dimensions than one launch can take");
  }
  table_.assign(words, 0);
  forget_addresses();

  uint64_t chunks = 0;
  for (size_t item = 0; item < entries_.size(); ++item) {
    table_[item] = chunks;
    chunks += write_item(format, item);
    if (chunks > std::numeric_limits<int32_t>::max()) {
      arguments.fail<ValueError>("has more elements than one launch can take");
    }
    item_words(item)[Program::kHostWordsWord] =
        first_set + (entries_[item].set - entries_[0].set) * own.host_words;
  }
  layouts_ = Recycled<Layout>();
  return {executable_.get(), table_, static_cast<uint32_t>(entries_.size()),
          static_cast<uint32_t>(chunks)};
}

void Dispatch::forget_addresses() {
  filled_for_.assign(stage_->fields.size(), std::numeric_limits<uint64_t>::max());
}

void Dispatch::fill(const Arguments& arguments, const Scratch& scratch, uint64_t address) {
  const size_t fields = stage_->fields.size();
  for (size_t k = 0; k < fields; ++k) {
    const auto& [source, index, window] = stage_->fields[k];
    const uint64_t base =
        source == Source::Buffer ? address + scratch.start(batch_->regions[index]) : 0;
    const Slot* const tensors = source == Source::Slot ? &arguments[index] : nullptr;
    const uint64_t key = tensors != nullptr ? tensors->version() : base;
    if (std::exchange(filled_for_[k], key) == key) continue;

    const bool by_item = tensors != nullptr && tensors->spread() == Slot::Spread::Items;
    for (size_t item = 0; item < entries_.size(); ++item) {
      const size_t position = entries_[item].position;
      const uint64_t start =
          tensors == nullptr
              ? base
              : tensors->word(by_item ? position : arguments.index_of(index, position));
      item_words(item)[Program::field_word(static_cast<int>(k))] =
          start + offsets_[item * fields + k];
    }
  }
  uint64_t* const sets = item_words(entries_.size());
  std::copy_n(batch_->host_words.data() + entries_[0].set * stage_->program.host_words,
              table_.data() + table_.size() - sets, sets);
}

}  // namespace lanewise
