#include "backends/cpu/grouped_interpreter.h"

#include <memory>
#include <numeric>

#include "core/shape.h"

namespace lanewise::cpu {
namespace {

using Cut = Program::Cut;

constexpr size_t kBufferBytes = buffer_pitch(kGroupedTile);
constexpr size_t kPackBytes = kPack * sizeof(uint64_t);

template <class Visitor>
void for_each_phase(const GroupedRoutine& routine, Visitor visit) {
  for (const auto& pass : routine.passes) {
    std::ranges::for_each(pass.rows, visit);
    for (const GroupedRoutine::Phases& phases : pass.sweeps) std::ranges::for_each(phases, visit);
  }
}

bool is_run(const Node& node) {
  return is_reduction(node.op) && node.scope.is_local() && is_short_run(node.scope.extents);
}

size_t arena_bytes(const GroupedRoutine& routine) {
  const Graph& graph = routine.program.graph;
  size_t buffers = routine.buffers + routine.outputs + 1;
  for (Id id = 0; id < graph.size(); ++id) buffers += is_run(graph[id]) ? 1 : 0;
  size_t bytes = buffers * kBufferBytes + routine.buffers * kPackBytes +
                 2 * Arena::bytes_of<uint64_t>(graph.size() + 1) +
                 Arena::bytes_of<TileOperand>(routine.program.operands.size()) +
                 routine.kept.size() * buffer_pitch(routine.room);
  for_each_phase(routine, [&](const Phase& phase) { bytes += Machine::bytes_for(phase.routine); });
  return bytes;
}

template <class T>
T& kept() {
  thread_local T memory;
  return memory;
}

/// The rows of a tile. A count that makes whole packs spares the copies.
int64_t rows_in_tile(int64_t columns) {
  const int64_t most = std::max<int64_t>(kGroupedTile / std::max<int64_t>(columns, 1), 1);
  const int64_t multiple = kPack / std::gcd<int64_t>(columns, kPack);
  return most < multiple ? most : most / multiple * multiple;
}

/// Those of whole tiles, and few enough to be the elements of one.
int64_t rows_in_strip(int64_t columns) {
  const int64_t in_tile = rows_in_tile(columns);
  const int64_t most = std::min(kGroupedPatch / std::max<int64_t>(columns, 1), kGroupedTile);
  return std::max<int64_t>(most / in_tile, 1) * in_tile;
}

}  // namespace

GroupedInterpreter::GroupedInterpreter(const GroupedRoutine& routine, const Launch& launch,
                                       bool streams)
    : routine_(routine),
      program_(routine.program),
      graph_(program_.graph),
      launch_(launch),
      streams_(streams),
      arena_(arena_bytes(routine)),
      machines_(kept<std::vector<Machine>>()),
      scalars_(arena_.take<uint64_t>(graph_.size() + 1) + 1),
      held_(arena_.take<std::byte*>(graph_.size())),
      outputs_(arena_.take(routine.outputs * kBufferBytes)),
      packs_(arena_.take(routine.buffers * kPackBytes)),
      work_(arena_.take(kBufferBytes)),
      operands_(arena_.take<TileOperand>(program_.operands.size())),
      pieces_(kept<std::vector<std::vector<uint64_t>>>()) {
  std::byte* const buffers = arena_.take(routine.buffers * kBufferBytes);
  machines_.clear();
  for_each_phase(
      routine, [&](const Phase& phase) { machines_.emplace_back(phase.routine, buffers, arena_); });
  for (Id id = 0; id < graph_.size(); ++id) {
    if (is_run(graph_[id])) held_[id] = arena_.take(kBufferBytes);
  }
  for (const Id id : routine.kept) held_[id] = arena_.take(buffer_pitch(routine.room));
  pieces_.resize(std::max<size_t>(pieces_.size(), graph_.size()));
}

void GroupedInterpreter::run(uint32_t first_chunk, uint32_t end_chunk) {
  for (size_t item = item_of(launch_, first_chunk); first_chunk < end_chunk; ++item) {
    const auto start = static_cast<uint32_t>(launch_.table[item]);
    const uint32_t next = item + 1 == launch_.items ? launch_.chunks : launch_.table[item + 1];
    const uint32_t end = std::min(end_chunk, next);
    if (next > start && begin_item(item)) {
      const int64_t tasks_in_chunk = pieces(item_[Program::kCountWord], next - start);
      run_tasks((first_chunk - start) * tasks_in_chunk,
                std::min<int64_t>((end - start) * tasks_in_chunk, item_[Program::kCountWord]));
    }
    first_chunk = end;
  }
}

/// False if it is skipped.
bool GroupedInterpreter::begin_item(size_t item) {
  item_ = words_of(launch_, item, program_.item_words());
  if (!evaluate_scalars(graph_, routine_.scalars, place_of(launch_, item_), scalars_)) return false;
  for (Machine& machine : machines_) machine.run_head({.fields = scalars_});
  return true;
}

void GroupedInterpreter::run_tasks(int64_t first, int64_t end) {
  const Extents unit = program_.walk.units.extents;
  const int64_t across = cut(Cut::Across);
  const int64_t down = cut(Cut::Down);
  while (first < end) {
    const int64_t column = first % across;
    const int64_t band = first / across % down;
    const bool joins_down = across == 1 && unit.height == 0;
    const int64_t bands = joins_down ? std::min(end - first, down - band) : 1;
    const int64_t units = routine_.has_units ? 1 : std::min(end - first, across - column);
    const int64_t x = across == 1 ? 0 : column << unit.width;
    const int64_t y = band * cut(Cut::Band);
    run_rectangle({first / across / down, y, std::min(bands * cut(Cut::Band), cut(Cut::Height) - y),
                   x, across == 1 ? size(0) : std::min(units << unit.width, size(0) - x)});
    first += bands * units;
  }
}

void GroupedInterpreter::run_rectangle(const Tile& rectangle) {
  const int64_t end = rectangle.y + rectangle.rows;
  const int64_t most =
      program_.walk.units.extents.height != 0 ? rectangle.rows : rows_in_strip(rectangle.columns);
  for (patch_ = rectangle; patch_.y < end; patch_.y += patch_.rows) {
    // Within the second dimension one stride leads from row to row.
    const int64_t in_dimension = size(1) - (patch_.plane * cut(Cut::Height) + patch_.y) % size(1);
    patch_.rows = std::min({most, end - patch_.y, in_dimension});
    run_patch();
  }
}

void GroupedInterpreter::run_patch() {
  for (int k = 0; std::cmp_less(k, program_.operands.size()); ++k)
    std::construct_at(operands_ + k, program_, item_, k, patch_);
  const int64_t bottom = patch_.y + patch_.rows;
  const int64_t most = patch_.rows == 1 ? 1 : rows_in_strip(patch_.columns);
  Machine* machines = machines_.data();
  for (const auto& pass : routine_.passes) {
    const bool is_last = &pass == &routine_.passes.back();
    Machine* const first = machines;
    for (strip_ = patch_; strip_.y < bottom; strip_.y += strip_.rows) {
      strip_.rows = std::min(most, bottom - strip_.y);
      run_strip(pass, machines = first, streams_ && is_last);
    }
    if (is_last) break;
    for (const Phase::Port& port : pass.sweeps.back().back().ports) {
      if (port.end != kNone) finish_unit(port.end);
    }
  }
}

/// Moves `machines` past those of the pass.
void GroupedInterpreter::run_strip(const GroupedRoutine::Pass& pass, Machine*& machines,
                                   bool prefetches) {
  Machine* const for_rows = machines;
  std::byte* next_output = outputs_;
  const auto run_phases = [&](const GroupedRoutine::Phases& phases) {
    for (const Phase& phase : phases) run_phase(phase, *machines++, next_output, prefetches);
  };
  tile_ = strip_;
  run_phases(pass.rows);

  std::byte* const first_output = next_output;
  const int64_t bottom = strip_.y + strip_.rows;
  const int64_t right = strip_.x + strip_.columns;
  const int64_t most = strip_.rows == 1 ? 1 : rows_in_tile(strip_.columns);
  for (; tile_.y < bottom; tile_.y += tile_.rows) {
    tile_.rows = std::min(most, bottom - tile_.y);
    tile_.x = strip_.x;
    do {  // a row without elements has a tile too
      tile_.columns = std::min(right - tile_.x, kGroupedTile - tile_.x % kGroupedTile);
      // A square's rows are too short for the processor to see where they lead.
      if (prefetches && program_.walk.units.extents.height != 0 && right < size(0)) {
        for (size_t k = 0; k < program_.operands.size(); ++k)
          operands_[k].part(patch_, tile_).prefetch_beside();
      }
      machines = for_rows + pass.rows.size();
      next_output = first_output;
      for (const GroupedRoutine::Phases& phases : pass.sweeps) {
        run_phases(phases);
        end_phases(phases, machines - phases.size());
      }
      tile_.x += tile_.columns;
    } while (tile_.x < right);
  }
  tile_ = strip_;
  end_phases(pass.rows, for_rows);
}

// Only after all have run, since a finer phase may have read in place what a coarser one replaces.
void GroupedInterpreter::end_phases(const GroupedRoutine::Phases& phases, const Machine* machines) {
  for (size_t k = 0; k < phases.size(); ++k) {
    for (const Routine::Transfer& store : phases[k].routine.stores) {
      const Id end = phases[k].ports[store.operand].end;
      if (end != kNone) end_sweep(end, machines[k].registers[store.from.id].data);
    }
  }
}

/// Where the tile has its values of a reduction, or of what one phase leaves for another.
std::byte* GroupedInterpreter::held(Id id) const {
  const Node& node = graph_[id];
  int64_t before = 0;
  if (is_reduction(node.op)) {
    before = is_run(node) ? 0 : tile_.y - patch_.y;
  } else if (width_of(node) == Extents::kWhole) {
    before = tile_.y - strip_.y;
  } else if (node.scope == Scope::element() && routine_.room > kGroupedTile) {
    before = (tile_.y - patch_.y) * patch_.columns + tile_.x - patch_.x;
  }
  return held_[id] + before * bytes_of(node.type);
}

/// A node's values for a phase of this width. They may be put in `buffer`, or if they are all the
/// same in `pack`.
Register GroupedInterpreter::fetch(Id id, int width, std::byte* buffer, std::byte* pack) {
  const Node& node = graph_[id];
  const int bytes = bytes_of(node.type);
  const size_t advance = kPack * bytes;
  const bool is_own_width = width_of(node) == width;
  std::byte* values = is_own_width ? buffer : work_;
  if (node.op == Op::Offset) {
    operand(id).write_offsets(reinterpret_cast<uint64_t*>(values));
  } else if (node.op == Op::Load) {
    const TileOperand tensor = operand(id);
    const Register direct = tensor.direct();
    if (direct.data != nullptr && is_own_width) return direct;
    if (direct.data != nullptr && direct.gap == 0) {
      values = direct.data;
    } else {
      tensor.load(values);
    }
  } else {
    values = held(id);
  }
  if (is_own_width) return {values, advance};
  const bool is_by_row = tile_.rows == 1 || (tile_.columns > 0 && tile_.values(width) % kPack == 0);
  if (tile_.values(width_of(node)) != 1 || !is_by_row) {
    spread(values, width_of(node), buffer, width, bytes, tile_);
    return {buffer, advance};
  }
  // One pack serves each row.
  std::byte* const packs = tile_.rows == 1 ? pack : buffer;
  with_size(bytes, [&]<class T>(T) {
    for (int64_t row = 0; row < tile_.rows; ++row)
      std::fill_n(reinterpret_cast<T*>(packs) + row * kPack, kPack,
                  T{reinterpret_cast<T*>(values)[row]});
  });
  return {packs, 0, tile_.rows == 1 ? 0 : static_cast<ptrdiff_t>(advance)};
}

void GroupedInterpreter::run_phase(const Phase& phase, Machine& machine, std::byte*& next_output,
                                   bool prefetches) {
  const Routine& routine = phase.routine;
  Register* const registers = machine.registers;
  // The first steps each prefetch a tensor: its next rows, or the rest of this one.
  std::array<Ahead, 8> ahead;
  size_t streams = 0;
  const auto note_stream = [&](Id node, const Register& now) {
    if (!prefetches || phase.width != 0 || streams == ahead.size()) return;
    const TileOperand tensor = operand(node);
    if ((tensor.row_bytes() == 0 && routine_.has_units) || now.gap != 0) return;
    const int64_t distance = routine_.has_units ? patch_.rows * tensor.row_bytes()
                                                : 2 * kGroupedTile * now.advance / kPack;
    if (now.data == tensor.direct().data)
      ahead[streams++] = {pointer(reinterpret_cast<uintptr_t>(now.data) + distance), now.advance};
  };

  bool has_gaps = false;
  for (const Routine::Transfer& load : routine.loads) {
    const Id node = phase.ports[load.operand].node;
    Register& own = registers[load.from.id];
    own = fetch(node, phase.width, machine.buffer(load.from.buffer),
                packs_ + load.from.buffer * kPackBytes);
    has_gaps |= own.gap != 0;
    if (graph_[node].op == Op::Load && width_of(graph_[node]) == 0) note_stream(node, own);
  }
  for (const Routine::Transfer& store : routine.stores) {
    const auto [node, end, is_kept] = phase.ports[store.operand];
    Register& own = registers[store.from.id];
    own = {std::exchange(next_output, next_output + kBufferBytes), own.advance};
    if (is_kept) {
      own.data = held(node);
    } else if (end == kNone) {
      held_[node] = own.data;
    }
    if (end == kNone || !is_element_store(end)) continue;
    // A step writes straight into the tensor, unless a later one is to read what was there.
    const Register direct = operand(end).direct();
    const auto is_overwritten = [&](const Routine::Transfer& load) {
      return registers[load.from.id].data == direct.data &&
             std::ranges::count(store.read_later, load.operand) > 0;
    };
    if (direct.data != nullptr && std::ranges::none_of(routine.loads, is_overwritten)) own = direct;
    has_gaps |= own.gap != 0;
    note_stream(end, own);
  }

  const auto rows = static_cast<size_t>(tile_.rows);
  const auto values = static_cast<size_t>(tile_.values(phase.width));
  const Packs packs =
      has_gaps ? Packs{values / kPack, rows} : Packs{(rows * values + kPack - 1) / kPack};
  for (size_t k = 0; const Step& step : routine.body) {
    step.run(step, registers, packs, k < streams ? ahead[k] : Ahead{work_, 0});
    ++k;
  }
}

bool GroupedInterpreter::is_element_store(Id end) const {
  const Node& node = graph_[end];
  return node.op == Op::Store && node.scope == Scope::element() &&
         !graph_[node.in[0]].scope.is_column();
}

void GroupedInterpreter::end_sweep(Id end, std::byte* values) {
  const Node& node = graph_[end];
  if (is_reduction(node.op)) return reduce(end, values);
  if (node.op == Op::Raise)
    return raise_flag(node, values, tile_.rows * tile_.values(width_of(node)), scalars_);
  if (graph_[node.in[0]].scope.is_column()) return add_to_columns(end, values);
  // A unit's value is stored last, since it may take the place of one that each tile loads.
  const bool is_due =
      width_of(node) <= kShortRun || tile_.x + tile_.columns == patch_.x + patch_.columns;
  const bool is_in_buffer = std::greater_equal()(values, outputs_) && std::less()(values, packs_);
  if (is_due && is_in_buffer) operand(end).store(values);
}

void GroupedInterpreter::reduce(Id reduction, const std::byte* terms) {
  const Node& node = graph_[reduction];
  const Fold fold = routine_.reductions[reduction].fold;
  const int64_t bytes = size_of(node.type);
  if (!is_run(node)) {
    // A tile has several rows or is one of several pieces, so its values are neighbours either way.
    const int64_t in_row = std::max<int64_t>(pieces(patch_.columns, kGroupedTile), 1);
    std::vector<uint64_t>& all = pieces_[reduction];
    all.resize(std::max<size_t>(all.size(), patch_.rows * in_row + kPack));
    const int64_t first = (tile_.y - patch_.y) * in_row + (tile_.x - patch_.x) / kGroupedTile;
    return fold(terms, reinterpret_cast<std::byte*>(all.data()) + first * bytes, work_, tile_.rows,
                tile_.columns);
  }
  const int64_t run = std::min(int64_t{1} << width_of(node), tile_.columns);
  std::byte* values = held_[reduction];
  if (run == 0) return;
  const int64_t whole = tile_.columns / run;
  if (tile_.columns % run == 0) return fold(terms, values, work_, tile_.rows * whole, run);
  for (int64_t row = 0; row < tile_.rows; ++row) {
    fold(terms, values, work_, whole, run);
    fold(terms + whole * run * bytes, values + whole * bytes, work_, 1, tile_.columns % run);
    terms += tile_.columns * bytes;
    values += (whole + 1) * bytes;
  }
}

void GroupedInterpreter::finish_unit(Id reduction) {
  const Node& node = graph_[reduction];
  const Fold fold = routine_.reductions[reduction].fold;
  auto* const values = held_[reduction] = reinterpret_cast<std::byte*>(pieces_[reduction].data());
  if (patch_.columns > kGroupedTile)
    fold(values, values, values, patch_.rows, pieces(patch_.columns, kGroupedTile));
  if (program_.walk.units.extents.height == 0) return;
  fold(values, values, values, 1, patch_.rows);
  with_size(size_of(node.type), [&]<class T>(T) {
    std::fill_n(reinterpret_cast<T*>(values), patch_.rows, T{*reinterpret_cast<T*>(values)});
  });
}

void GroupedInterpreter::add_to_columns(Id store, const std::byte* terms) const {
  const Node& node = graph_[store];
  const int64_t bytes = size_of(node.type);
  const int64_t band_rows = cut(Cut::Band);
  for (int64_t y = tile_.y; y < tile_.y + tile_.rows;) {
    const int64_t band = y / band_rows;
    const int64_t rows = std::min((band + 1) * band_rows, tile_.y + tile_.rows) - y;
    const int64_t first = (band * cut(Cut::Planes) + tile_.plane) * size(0) + tile_.x;
    std::byte* const sums =
        pointer(item_[Program::field_word(static_cast<int>(node.imm))] + first * bytes);
    if (y == band * band_rows) std::fill_n(sums, tile_.columns * bytes, std::byte{});
    routine_.reductions[node.in[0]].accumulate(terms, sums, rows, tile_.columns);
    terms += rows * tile_.columns * bytes;
    y += rows;
  }
}

}  // namespace lanewise::cpu
