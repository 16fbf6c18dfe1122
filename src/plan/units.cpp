#include "plan/units.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/shape.h"
#include "plan/scratch.h"
#include "plan/workload.h"

namespace lanewise {
namespace {

constexpr int kWhole = Extents::kWhole;
/// Pieces of a row are at least 2^8 elements wide, and rows of over 2^14 are all alike.
constexpr int kNarrowestPiece = 8;
constexpr int kLongRow = 15;
/// The log2 of the threads that most devices can shuffle among.
constexpr int kUsualSubgroup = 5;
/// About what a large GPU holds at once, if each has many registers.
constexpr int64_t kManyThreads = 1 << 16;
/// A size class holds three small numbers.
constexpr int kDigit = 64;

int log2_ceil(int64_t n) { return n <= 1 ? 0 : std::bit_width(static_cast<uint64_t>(n - 1)); }

bool is_stored(const Graph& graph, int operand) {
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Op::Store && std::cmp_equal(graph[id].imm, operand)) return true;
  }
  return false;
}

Access access_of(const Program& program, const Layout& item, int operand, int vector,
                 bool may_repeat) {
  const OperandFormat format = program.operands[operand];
  const int64_t stride = item.strides[0][operand];
  if (format.bits == 0) return Access::Gather;
  if (format.extents != Extents() || (stride == 0 && may_repeat)) return Access::Splat;
  const bool is_too_short = vector * format.bits < (format.is_nibble() ? 8 : 32);
  if (stride != 1 || item.sizes[0] % vector != 0 || is_too_short) return Access::Gather;
  for (int d = 1; d < item.rank(); ++d) {
    if (item.strides[d][operand] % vector != 0) return Access::Gather;
    may_repeat &= item.strides[d][operand] == 0;
  }
  return may_repeat ? Access::Repeated : Access::Vector;
}

/// False if some tensor is left to be gathered.
bool choose_access(const Stage& stage, std::span<const Layout> items, Walk& walk) {
  const Program& program = stage.program;
  bool all_fast = true;
  walk.access.clear();
  for (int operand = 0; std::cmp_less(operand, program.operands.size()); ++operand) {
    const bool may_repeat = !is_stored(program.graph, operand);
    Access common = access_of(program, items[0], operand, walk.vector, may_repeat);
    for (const Layout& item : items.subspan(1)) {
      const Access own = access_of(program, item, operand, walk.vector, may_repeat);
      if (own != common)
        common = std::max(own, common) == Access::Repeated ? Access::Vector : Access::Gather;
    }
    if (common == Access::Repeated && stage.unit.height != 0) common = Access::Vector;
    all_fast &= common != Access::Gather || program.operands[operand].bits == 0;
    walk.access.push_back(common);
  }
  return all_fast;
}

/// As many elements as make 16 bytes of the widest tensor that streams from memory.
void choose_vector(const Stage& stage, const Workload& work, std::span<const Layout> items,
                   int widest, Walk& walk) {
  constexpr int kShortest = 4;
  const int most = 1 << std::min({work.narrowest_block, widest, 4});
  walk.vector = std::min(kShortest, most);
  if (!choose_access(stage, items, walk)) return;
  int bytes = 1;
  for (size_t k = 0; k < walk.access.size(); ++k) {
    const Field& field = stage.fields[k];
    const bool streams = walk.access[k] == Access::Vector && field.source == Field::Source::Slot;
    if (streams) bytes = std::max(bytes, stage.program.operands[k].bytes());
  }
  Walk longer = walk;
  // A run's values are computed for each vector. Where few bytes are written for that, or a row has
  // work besides, instructions run short unless the vectors are longer.
  const bool wants_long =
      work.only_quantizes || (work.widest_run > 0 && stage.unit == Extents::row());
  const int moved = wants_long ? 32 : 16;
  longer.vector =
      std::clamp(moved / bytes, walk.vector, stage.has_columns ? std::min(most, 8) : most);
  while (!choose_access(stage, items, longer)) longer.vector /= 2;
  walk = std::move(longer);
}

/// The widest pieces, up to 2^most, that leave at most an eighth of the threads idle.
int choose_piece(std::span<const Layout> items, int least, int most) {
  const auto wastes = [&](int width) {
    double used = 0;
    double idle = 0;
    for (const Layout& item : items) {
      const int64_t spare = (pieces(item.sizes[0], int64_t{1} << width) << width) - item.sizes[0];
      used += static_cast<double>(item.count);
      idle += static_cast<double>(spare) * static_cast<double>(item.height * item.planes);
    }
    return idle > used / 8;
  };
  while (most > least && wastes(most)) --most;
  return std::max(most, least);
}

/// If each held one vector of a band's rows.
int64_t threads_in_bands(std::span<const Layout> items, int vector) {
  int64_t threads = 0;
  for (const Layout& item : items) threads += item.count / item.band / vector;
  return threads;
}

/// Shares a unit of `vectors` among threads that hold `wanted` each if that fits, and at most
/// `most`.
void share_unit(int64_t vectors, int wanted, int most, Units& units) {
  units.is_resident = pieces(vectors, kWorkgroup) <= most;
  units.threads = kWorkgroup;
  units.vectors = wanted;
  if (!units.is_resident) return;
  // The threads of a unit should still move whole sectors of memory together.
  constexpr int64_t kFewest = 4;
  const auto threads_for = [&](int64_t each) {
    return std::bit_ceil<uint64_t>(pieces(vectors, each));
  };
  units.threads = static_cast<int>(std::clamp<int64_t>(
      threads_for(wanted), std::min<int64_t>(kFewest, threads_for(1)), kWorkgroup));
  units.vectors = static_cast<int>(pieces(vectors, units.threads));
  // Half the threads, with one vector more than that, may fit a width like 2,304 more closely.
  const int64_t each = pieces(vectors, std::max(units.threads / 2, 1));
  if (each < 2 * units.vectors && each <= std::min(most, std::max(wanted + 1, 3)) &&
      units.threads > kFewest) {
    units.threads /= 2;
    units.vectors = static_cast<int>(each);
  }
}

bool is_filled(const Walk& walk, std::span<const Layout> items) {
  const Units& units = walk.units;
  const int64_t span = int64_t{units.threads} * units.vectors * walk.vector;
  const bool is_row = units.extents.width == kWhole;
  if (units.extents.height != 0 || (!is_row && int64_t{1} << units.extents.width != span))
    return false;
  return std::ranges::all_of(
      items, [&](const Layout& item) { return item.sizes[0] > 0 && item.sizes[0] % span == 0; });
}

/// A workgroup that holds its rows loads nothing while it exchanges and computes. Others must fit
/// beside it, or the next rows must be on their way. The bounds were measured on the norms.
void keep_memory_busy(const Stage& stage, const Workload& work, int vector_bytes, Walk& walk) {
  constexpr int kBytesAhead = 4 << 20;
  Units& units = walk.units;
  int weight_bytes = 0;
  for (size_t k = 0; k < walk.access.size(); ++k)
    weight_bytes += walk.access[k] == Access::Repeated ? stage.program.operands[k].bytes() : 0;
  // A thread's registers, before it computes anything.
  const int loaded = units.rows * units.vectors * vector_bytes / 4;
  const int held =
      loaded + units.vectors * walk.vector * (weight_bytes + 4 * work.column_words) / 4;
  if (stage.has_columns) {
    if (held > 80) return;
    units.workgroups = 2;
    units.is_tight = held > 64;
    // Threads that share a workgroup with other tasks also hold their own addresses.
    const int room = units.threads == kWorkgroup ? 72 : 64;
    units.loads_early = walk.vector == 8 && units.vectors == 2 && held + loaded <= room;
  } else if (work.widest_run > 0) {
    units.is_tight = held <= 64 && !work.has_much_arithmetic;
    units.workgroups = units.is_tight ? 3 : 0;
  } else if (units.threads >= 1 << kUsualSubgroup && loaded > 0) {
    units.rows_ahead = kBytesAhead / (units.threads * units.vectors * vector_bytes);
  }
}

}  // namespace

bool has_squares(const Stage& stage) {
  return stage.unit.height != 0 ||
         std::ranges::any_of(stage.program.operands, [](const OperandFormat& operand) {
           return operand.extents.height != 0;
         });
}

Layout lay_out_rows(const Stage& stage, const Dimensions& shape,
                    std::span<const Dimensions> strides, const Order& order,
                    int& square_dimension) {
  const int rank = shape.rank();
  const auto strides_along = [&](int axis) {
    Recycled<int64_t> all;
    for (const Dimensions& each : strides) all.push_back(axis < rank ? each.axis(axis) : 0);
    return all;
  };
  // The rows of a plane come first: those that a column sums, or those that squares span.
  const bool is_free = !stage.has_columns && stage.unit.height == 0;
  const auto is_in_plane = [&](int axis) {
    return is_free || (stage.has_columns ? axis < kMaxRank && (stage.column_axes >> axis & 1) != 0
                                         : axis == 1);
  };
  Recycled<int> axes;
  for (const bool in_plane : {true, false}) {
    for (int i = 0; i < rank; ++i) {
      const int axis = is_free ? rank - 1 - order[i] : i;
      if (axis > 0 && is_in_plane(axis) == in_plane) axes.push_back(axis);
    }
  }

  Layout item{.count = count_of(shape.span()).value_or(0), .height = 1, .planes = 1};
  if (stage.has_columns) item.band = band_for(shape);
  item.add_dimension(shape.axis(0), strides_along(0), false);
  square_dimension = 0;
  for (const int axis : axes) {
    (is_in_plane(axis) ? item.height : item.planes) *= shape.axis(axis);
    const bool is_square = axis == 1 && has_squares(stage);
    if (shape.axis(axis) == 1 && !is_square) continue;
    const bool may_merge = item.rank() > 1 && !is_square && square_dimension != item.rank() - 1;
    item.add_dimension(shape.axis(axis), strides_along(axis), may_merge);
    if (is_square) square_dimension = item.rank() - 1;
  }
  if (item.rank() == 1) item.add_dimension(1, strides_along(rank), false);
  return item;
}

int size_class(const Stage& stage, const Layout& item, int square_dimension) {
  const Extents unit = stage.unit;
  const int widest = unit == Extents()        ? kNarrowestPiece
                     : unit == Extents::row() ? kLongRow
                                              : unit.width;
  // Several whole rows are a square that is wide enough. Without elements they have no such
  // square, but still a value to store.
  const bool stays_whole = unit.width == kWhole && unit.height != 0 && item.sizes[0] == 0;
  const int width = stays_whole ? kWhole : std::min(log2_ceil(item.sizes[0]), widest);
  const int height = std::min<int>(log2_ceil(item.height), unit.height);
  return (square_dimension * kDigit + height) * kDigit + width;
}

Walk choose_units(const Stage& stage, std::span<const Layout> items, int size_class) {
  Walk walk;
  Units& units = walk.units;
  int64_t widest = 1;
  int64_t tallest = 1;
  for (const Layout& item : items) {
    widest = std::max(widest, item.sizes[0]);
    tallest = std::max(tallest, item.height);
    walk.rank = std::max(walk.rank, item.rank());
    walk.wide |= item.needs_64_bits();
  }
  const Workload work(stage);
  choose_vector(stage, work, items, size_class % kDigit, walk);
  units.square_dimension = size_class / kDigit / kDigit;
  units.has_whole_vectors = std::ranges::all_of(
      items, [&](const Layout& item) { return item.sizes[0] % walk.vector == 0; });

  // Memory stays busy with four loads in flight for each thread; registers bound what it can keep.
  int vector_bytes = 0;
  for (size_t k = 0; k < walk.access.size(); ++k) {
    const bool is_kept = stage.program.operands[k].bits != 0 && walk.access[k] != Access::Splat &&
                         !is_stored(stage.program.graph, static_cast<int>(k));
    if (is_kept && walk.access[k] != Access::Repeated)
      vector_bytes += walk.vector * std::max(stage.program.operands[k].bytes(),
                                             walk.access[k] == Access::Gather ? 4 : 0);
  }
  int in_flight = vector_bytes <= 32 ? 4 : vector_bytes <= 64 ? 2 : 1;
  // Where instructions run short, more workgroups hide the wait instead.
  const bool is_heavy = work.has_only_runs && work.has_much_arithmetic;
  if (is_heavy || (work.only_quantizes && vector_bytes >= 32)) in_flight = 1;
  const int most = std::clamp(
      std::min(256 / std::max(vector_bytes, 1), (stage.has_columns ? 32 : 64) / walk.vector),
      in_flight, 8);
  const bool has_rows = stage.unit.height == 0 && tallest >= in_flight;
  // One band is the work of one unit's threads. If there are few, a large GPU is short of threads
  // and has registers to spare. If there are many, two workgroups must fit side by side.
  const bool has_bands = stage.has_columns && stage.unit == Extents::row();
  const bool has_few_bands = has_bands && threads_in_bands(items, walk.vector) <= kManyThreads;
  if (has_bands && !has_few_bands) in_flight = std::min(in_flight, 2);

  const int log2_vector = log2_ceil(walk.vector);
  // A run of more vectors than a subgroup has threads is best held by one, as a row is.
  const bool is_by_runs = stage.unit == Extents() && !stage.has_columns &&
                          work.widest_run > log2_vector + kUsualSubgroup &&
                          widest >= 1 << work.widest_run;
  if (is_by_runs) {
    units.extents.width = work.widest_run;
  } else if (stage.unit == Extents()) {
    const int full = log2_ceil(widest);
    const int least = std::min(std::max(work.widest_run, kNarrowestPiece), full);
    const int filling =
        log2_ceil(kWorkgroup * walk.vector * (has_rows || stage.has_columns ? 1 : in_flight));
    units.extents.width =
        choose_piece(items, std::max(least, log2_vector), std::min(filling, full));
  } else {
    units.extents = {
        static_cast<uint8_t>(stage.unit == Extents::row() ? kWhole : size_class % kDigit),
        static_cast<uint8_t>(size_class / kDigit % kDigit)};
  }
  const int64_t elements = units.extents.width == kWhole
                               ? widest
                               : int64_t{1} << (units.extents.width + units.extents.height);
  walk.wide |= elements >= int64_t{1} << 30;
  // What is computed for each unit is computed by each of its threads, so fewer threads cost less.
  // But each vector of a row has column sums of its own, for which there are only so many
  // registers; and weights of its own.
  const bool is_crowded =
      stage.has_columns || std::ranges::count(walk.access, Access::Repeated) > 1;
  const bool is_spread = has_few_bands || (has_rows && stage.unit == Extents() && !is_by_runs);
  const int wanted = is_spread ? 1 : is_crowded ? std::min(in_flight, 2) : in_flight;
  // A piece of a long unit must hold whole runs.
  const int least = std::max((1 << kShortRun) / (kWorkgroup * walk.vector), 1);
  share_unit(pieces(elements, walk.vector), wanted, std::max(most, least), units);
  if (!units.is_resident) {
    units.vectors = std::max(in_flight, least);
    const int64_t count = pieces(elements, int64_t{kWorkgroup} * units.vectors * walk.vector);
    // In steps, so that few widths need a kernel of their own.
    units.levels = std::min(static_cast<int>(pieces(log2_ceil(count + 1), 8)) * 8, 32);
  }
  units.is_filled = is_filled(walk, items);
  if (has_rows)
    units.rows = static_cast<int>(std::bit_floor<unsigned>(std::max(in_flight / units.vectors, 1)));
  // A thread's start costs as much as a few elements, so it takes more if that leaves enough
  // threads.
  if (is_heavy && has_rows && units.is_resident) {
    int64_t vectors = 0;
    for (const Layout& item : items) vectors += item.count / walk.vector;
    if (vectors >= 64 * kManyThreads) units.turns = 8;
  }
  if (is_heavy) units.workgroups = 4;
  if (stage.unit == Extents::row() && units.is_resident)
    keep_memory_busy(stage, work, vector_bytes, walk);
  return walk;
}

Tasks::Tasks(const Units& units, const Layout& item)
    : band(item.band != 0 ? item.band : int64_t{units.rows} * units.turns << units.extents.height),
      across(units.extents.count_along(0, item.sizes[0])),
      down(pieces(item.height, band)),
      count(across * down * item.planes) {}

}  // namespace lanewise
