#include "plan/pass.h"

#include <algorithm>
#include <limits>

#include "codegen/flaws.h"
#include "core/lock.h"

namespace lanewise {
namespace {

uint64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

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

}  // namespace

Pass::Pass(const Stage& stage, const Batch& batch, std::vector<Batch::Row> rows,
           std::span<Layout> layouts)
    : stage_(&stage),
      batch_(&batch),
      rows_(std::move(rows)),
      layouts_(layouts),
      walk_(choose_walk(stage.program, layouts)) {
  walk_.single = rows_.size() == 1;
}

Program Pass::program() const {
  Program program = stage_->program;
  program.walk = walk_;
  return program;
}

uint64_t Pass::count_chunks(size_t row) const {
  if (stage_->program.whole_rows) return 1;
  const int64_t count = rows_[row].count;
  if (!batch_->stages->reductions.empty()) return pieces(count, kSumChunk);
  if (!walk_.tiled) return pieces(count, executable_->chunk);
  const std::vector<int64_t>& sizes = layouts_[row].sizes;
  return pieces(sizes[0], kTileSide) * pieces(sizes[1], kTileSide) * (count / sizes[0] / sizes[1]);
}

void Pass::write_layout(const Program& format, size_t row) {
  const Layout& layout = layouts_[row];
  uint64_t* words = item_words(row);
  for (int d = 0; d < walk_.rank; ++d) {
    // A dense row among strided ones has one dimension. Those past a row's own have size 1.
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

Launch Pass::prepare(const Arguments& arguments, Runtime& runtime) {
  {
    const std::scoped_lock lock(setup_mutex());
    executable_ = stage_->compiled[{&runtime, walk_}];
  }
  if (!executable_) {
    try {
      executable_ = runtime.compile(program());
    } catch (const NeedsFloat64&) {
      refuse_float64(arguments);
    }
    const std::scoped_lock lock(setup_mutex());
    stage_->compiled[{&runtime, walk_}] = executable_;
  }
  Program format;
  format.operands = stage_->program.operands;
  format.columns = stage_->program.columns;
  format.walk = walk_;
  row_size_ = format.item_words();
  const size_t first_group = rows_.size() * (1 + row_size_);
  const size_t group_size = batch_->stages->group_words;
  const size_t words = first_group + (rows_.back().group + 1 - rows_[0].group) * group_size;
  if (words > std::numeric_limits<int32_t>::max()) {
    arguments.fail<ValueError>("has more tensors and dimensions than one launch can take");
  }
  table_.assign(words, 0);
  filled_for_.assign(stage_->columns.size(), std::numeric_limits<uint64_t>::max());

  uint64_t chunks = 0;
  for (size_t row = 0; row < rows_.size(); ++row) {
    table_[row] = chunks;
    chunks += count_chunks(row);
    if (chunks > std::numeric_limits<int32_t>::max()) {
      arguments.fail<ValueError>("has more elements than one launch can take");
    }
    item_words(row)[Program::kCountWord] = rows_[row].count;
    item_words(row)[Program::kGroupWord] =
        first_group + (rows_[row].group - rows_[0].group) * group_size;
    if (walk_.rank > 0) write_layout(format, row);
  }
  return {executable_.get(), table_, static_cast<uint32_t>(rows_.size()),
          static_cast<uint32_t>(chunks)};
}

void Pass::fill_addresses(const Arguments& arguments, int column) {
  const int slot = stage_->columns[column].index;
  const Slot& tensors = arguments[slot];
  const bool is_operand = std::cmp_less(column, stage_->program.operands.size());
  // One tensor with an element for each row takes a result of each tensor.
  int64_t step = 0;
  if (!is_operand && slot >= arguments.first_result()) {
    step = tensors[0].view.strides[0] * size_of(tensors[0].view.dtype);
  }
  const bool by_row = tensors.spread() == Slot::Spread::Rows;
  for (size_t row = 0; row < rows_.size(); ++row) {
    const size_t position = rows_[row].position;
    uint64_t address = tensors.word(by_row ? position : arguments.index_of(slot, position));
    if (is_operand && !layouts_[row].starts.empty()) {
      address += layouts_[row].starts[column] * stage_->program.operands[column];
    }
    item_words(row)[Program::column_word(column)] = address + position * step;
  }
}

void Pass::fill(const Arguments& arguments, const ScratchMap& map, uint64_t scratch) {
  using Source = Column::Source;
  for (int column = 0; column < stage_->program.columns; ++column) {
    const auto [source, index] = stage_->columns[column];
    const uint64_t key = source == Source::Slot ? arguments[index].version() : scratch;
    if (std::exchange(filled_for_[column], key) == key) continue;
    if (source == Source::Slot) {
      fill_addresses(arguments, column);
      continue;
    }
    for (size_t row = 0; row < rows_.size(); ++row) {
      const size_t position = rows_[row].position;
      uint64_t& word = item_words(row)[Program::column_word(column)];
      if (source == Source::Partials) {
        const auto [first, size] = map.partials[index];
        word = scratch + first + map.first_chunks[position] * size;
      } else {
        word = source == Source::Carried ? scratch + map.carried + position * map.carried_bytes
                                         : position;
      }
    }
  }
  uint64_t* const groups = item_words(rows_.size());
  std::copy_n(batch_->numbers.data() + rows_[0].group * batch_->stages->group_words,
              table_.data() + table_.size() - groups, groups);
}

}  // namespace lanewise
