#include "backends/cpu/flat_interpreter.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>

#include "lanewise/kernel.h"

namespace lanewise::cpu {
namespace {

/// The lanes, and room to set one pack of them aside.
constexpr size_t kLanesBytes = (kSumLanes + kPack) * 8 + kLine;

/// Fewer elements are cheaper to copy than to take as a tile of their own.
constexpr int64_t kWorthCopying = 256;

/// A register's data and gap, if it points into a tensor.
using Direct = std::pair<std::byte*, ptrdiff_t>;

/// A place in a strided item. A run is the rest of the innermost dimension.
class Cursor {
 public:
  Cursor(const Program& program, const uint64_t* item, int64_t index)
      : program_(program),
        words_(reinterpret_cast<const int64_t*>(item)),
        sizes_(words_ + program.size_word(0)) {
    for (int d = 0; d < program.walk.rank; ++d) {
      const int64_t outer = index < size(d) ? 0 : index / size(d);
      place_[d] = std::exchange(index, outer) - outer * size(d);
    }
  }

  /// Columns of a run, or several whole ones that are one stride apart.
  struct Rectangle {
    int64_t columns;
    int64_t rows;
  };
  /// The largest that starts here, and has at most `count` elements.
  Rectangle rectangle(int64_t count) const {
    const int64_t columns = std::min(size(0) - place_[0], count);
    if (columns < size(0) || program_.walk.rank == 1) return {columns, 1};
    const int64_t below = size(1) - place_[1];
    return {columns, below * columns <= count ? below : count / columns};
  }

  void pass(Rectangle done) {
    place_[0] += done.columns;
    for (int d = 0; d + 1 < program_.walk.rank && place_[d] == size(d); ++d) {
      place_[d] = 0;
      place_[d + 1] += d == 0 ? done.rows : 1;
    }
  }

  const int64_t* strides(int operand) const { return words_ + program_.stride_word(operand, 0); }
  int64_t offset(const int64_t* strides) const {
    return std::inner_product(strides, strides + program_.walk.rank, place_.begin(), int64_t{0});
  }

 private:
  int64_t size(int d) const { return sizes_[ptrdiff_t{2} * d]; }

  const Program& program_;
  const int64_t* words_;
  const int64_t* sizes_;
  std::array<int64_t, kMaxRank> place_;
};

/// Where `count` elements of a strided item lie, if they follow one another.
[[gnu::noinline]] std::optional<int64_t> offset_of_run(const Program& program, const uint64_t* item,
                                                       int operand, int64_t begin, int64_t count) {
  if (std::cmp_less(item[program.size_word(0)], count)) return std::nullopt;
  const Cursor cursor(program, item, begin);
  const int64_t* const strides = cursor.strides(operand);
  if (strides[0] != 1 || cursor.rectangle(count).columns < count) return std::nullopt;
  return cursor.offset(strides);
}

}  // namespace

FlatInterpreter::FlatInterpreter(const Routine& routine, const Launch& launch, bool streams)
    : routine_(routine),
      program_(routine.program),
      launch_(launch),
      item_size_(program_.item_words()),
      arena_(routine.buffers * buffer_pitch(routine.tile) + Machine::bytes_for(routine) +
             routine.reductions.size() * kLanesBytes + Arena::bytes_of<Share>(routine.body.size())),
      machine_(routine, arena_.take(routine.buffers * buffer_pitch(routine.tile)), arena_),
      lanes_(arena_.take(routine.reductions.size() * kLanesBytes)),
      shares_(arena_.take<Share>(routine.body.size())),
      patch_(program_.walk.in_patches ? item_size_ : 0) {
  share_prefetches(streams);
}

std::byte* FlatInterpreter::lanes(size_t reduction) const {
  return lanes_ + reduction * kLanesBytes;
}

inline std::byte* FlatInterpreter::contiguous(int operand, int64_t begin, size_t count) const {
  const int bytes = program_.operands[operand].bytes();
  if ((address(operand) & (bytes - 1)) != 0) return nullptr;  // steps need aligned elements
  std::byte* const tensor = pointer(address(operand));
  if (program_.walk.access[operand] == Access::Dense) return tensor + begin * bytes;
  const std::optional<int64_t> offset = offset_of_run(program_, item_, operand, begin, count);
  return offset ? tensor + *offset * bytes : nullptr;
}

template <bool kToTensor>
void FlatInterpreter::transfer(int operand, int64_t begin, size_t count, std::byte* tile) const {
  with_size(program_.operands[operand].bytes(), [&]<class T>(T) {
    constexpr int64_t kBytes = sizeof(T);
    std::byte* const tensor = pointer(address(operand));
    auto* next = reinterpret_cast<T*>(tile);
    if (program_.walk.access[operand] == Access::Dense) {
      return copy_run<kToTensor>(next, tensor + begin * kBytes, 1, count);
    }
    Cursor cursor(program_, item_, begin);
    const int64_t* const strides = cursor.strides(operand);
    for (const T* const end = next + count; next != end;) {
      const auto [columns, rows] = cursor.rectangle(end - next);
      copy_rows<kToTensor>(next, tensor + cursor.offset(strides) * kBytes, strides[0], columns,
                           rows == 1 ? 0 : strides[1], rows);
      next += rows * columns;
      cursor.pass({columns, rows});
    }
  });
}

void FlatInterpreter::run_body(int64_t begin, Packs packs) {
  const auto run_steps = [&](size_t first, size_t end) {
    for (size_t k = first; k < end; ++k) {
      const Step& step = routine_.body[k];
      const Share& share = shares_[k];
      const uint64_t next = address(share.operand) + begin * share.bytes + share.offset;
      step.run(step, machine_.registers, packs, {pointer(next), share.advance});
    }
  };
  const std::optional<Routine::Fork>& fork = routine_.fork;
  if (!fork) return run_steps(0, routine_.body.size());
  run_steps(0, fork->shared);
  const std::byte* const verdict = machine_.registers[routine_.body[fork->shared - 1].out].data;
  if (*verdict != std::byte{0}) return run_steps(fork->shared, routine_.body.size());
  clean_lanes_ = 0;
  for (const Step& step : fork->unusual) step.run(step, machine_.registers, packs, {lanes_, 0});
}

// Each step prefetches a piece of a later tile, so that the requests are spread evenly in time.
void FlatInterpreter::share_prefetches(bool streams) {
  constexpr size_t kNearest = 1024;
  std::array<int, 2 * kMaxParameters> dense;
  size_t count = 0;
  for (int k = 0; streams && count < dense.size() && std::cmp_less(k, program_.operands.size());
       ++k) {
    if (program_.walk.access[k] == Access::Dense) dense[count++] = k;
  }
  const size_t steps = routine_.body.size();
  const size_t tile = routine_.tile;
  std::fill_n(shares_, steps, Share{});
  for (size_t i = 0; count > 0 && i < steps; ++i) {
    const int operand = dense[i % count];
    const size_t bytes = program_.operands[operand].bytes();
    const size_t pieces = (steps - i % count + count - 1) / count;
    const size_t piece = tile * bytes / pieces;
    const size_t distance = steps == 1 ? kNearest : std::max(2 * tile, kNearest);
    shares_[i] = {operand, bytes, distance * bytes + i / count * piece,
                  (piece * kPack + tile - 1) / tile};
  }
}

// What a last pack holds past the elements must not reach a reduction.
template <bool kBack>
void FlatInterpreter::set_lanes_aside(size_t count) const {
  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    const auto [data, advance, gap] = machine_.registers[reduction.node];
    const size_t bytes = advance / kPack;
    std::byte* const past = data + count * bytes;
    std::byte* const aside = lanes(k++) + kSumLanes * bytes;
    std::memcpy(kBack ? past : aside, kBack ? aside : past, (kPack - count % kPack) * bytes);
  }
}

template <class Find>
void FlatInterpreter::run_tile(int64_t begin, size_t count, Packs packs, Find find) {
  // Steps take whole packs, so the end of a tensor goes through the buffers.
  const bool whole = count % kPack == 0;
  const auto place = [&](const Routine::Transfer& each, bool may_be_direct) {
    Register& own = machine_.registers[each.from.id];
    std::tie(own.data, own.gap) = may_be_direct ? find(each.operand) : Direct{};
    const bool is_direct = own.data != nullptr;
    if (!is_direct) own.data = machine_.buffer(each.from.buffer);
    return is_direct;
  };
  for (const auto& load : routine_.loads) {
    if (!place(load, whole))
      transfer<false>(load.operand, begin, count, machine_.buffer(load.from.buffer));
  }
  for (const auto& store : routine_.stores) {
    const auto is_output = [&](int operand) { return address(operand) == address(store.operand); };
    place(store, whole && std::ranges::none_of(store.read_later, is_output));
  }
  if (routine_.index != kNone) {
    auto* const index = reinterpret_cast<uint32_t*>(machine_.registers[routine_.index].data);
    std::iota(index, index + count, static_cast<uint32_t>(begin));
  }

  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    const size_t bytes = size_of(program_.graph[reduction.node].type);
    machine_.registers[reduction.node] = {lanes(k++) + begin % kSumLanes * bytes, kPack * bytes};
  }

  if (!whole) set_lanes_aside<false>(count);
  run_body(begin, packs);
  if (!whole) set_lanes_aside<true>(count);

  for (const auto& [node, condition] : routine_.raises) {
    raise_flag(program_.graph[node], machine_.registers[condition].data, count, machine_.values);
  }
  for (const auto& store : routine_.stores) {
    std::byte* const data = machine_.registers[store.from.id].data;
    if (data == machine_.buffer(store.from.buffer))
      transfer<true>(store.operand, begin, count, data);
  }
}

// A sum's lanes need tiles that start at round numbers, and a lookup takes only one row.
bool FlatInterpreter::goes_by_rows() const {
  return program_.walk.rank > 1 && routine_.reductions.empty() && routine_.table.empty() &&
         size(0) % int64_t{kPack} == 0 && size(0) * size(1) >= kWorthCopying;
}

// Each tile is a rectangle, so that the steps can work within tensors whose rows lie apart.
void FlatInterpreter::run_rows(int64_t begin, int64_t end) {
  for (Cursor cursor(program_, item_, begin); begin < end;) {
    const Cursor::Rectangle tile = cursor.rectangle(std::min<int64_t>(end - begin, routine_.tile));
    const size_t count = tile.columns * tile.rows;
    const auto find = [&](int operand) -> Direct {
      if (program_.walk.access[operand] == Access::Dense)
        return {contiguous(operand, begin, count), 0};
      const int64_t bytes = program_.operands[operand].bytes();
      const int64_t* const strides = cursor.strides(operand);
      if (strides[0] != 1 || (address(operand) & (bytes - 1)) != 0) return {};
      return {pointer(address(operand) + cursor.offset(strides) * bytes),
              (strides[1] - tile.columns) * bytes};
    };
    run_tile(begin, count, {tile.columns / kPack, static_cast<size_t>(tile.rows)}, find);
    cursor.pass(tile);
    begin += count;
  }
}

void FlatInterpreter::run_elements(int64_t begin, int64_t end) {
  if (goes_by_rows()) return run_rows(begin, end);
  // Lanes past the elements would only add zeros.
  const size_t used = std::bit_ceil<size_t>(std::min<int64_t>(end - begin, kSumLanes));
  const auto is_clean = [&](const Routine::Reduction& reduction) {
    return reduction.is_seldom && used <= clean_lanes_;
  };
  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    std::byte* const terms = lanes(k++);
    if (is_clean(reduction)) continue;
    std::memset(terms, 0, used * size_of(program_.graph[reduction.node].type));
  }
  clean_lanes_ = std::max(clean_lanes_, used);
  while (begin < end) {
    int64_t count = std::min(end - begin, static_cast<int64_t>(routine_.tile));
    if (count > kWorthCopying) count -= count % int64_t{kPack};
    run_tile(begin, count, {(count + kPack - 1) / kPack}, [&](int operand) {
      return Direct{contiguous(operand, begin, count), 0};
    });
    begin += count;
  }
  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    std::byte* const terms = lanes(k++);
    if (!is_clean(reduction)) reduction.fold(terms, terms, terms, 1, used);
    machine_.values[reduction.node] = 0;
    std::memcpy(&machine_.values[reduction.node], terms,
                size_of(program_.graph[reduction.node].type));
  }
}

// A patch is a small item of its own, whose lines stay in the caches.
void FlatInterpreter::run_patch() {
  const auto chunk = static_cast<int64_t>(chunk_);
  const int64_t across = (size(0) + kPatchSide - 1) / kPatchSide;
  const int64_t down = (size(1) + kPatchSide - 1) / kPatchSide;
  const int64_t x = chunk % across * kPatchSide;
  const int64_t y = chunk / across % down * kPatchSide;
  const int64_t corner = (chunk / across / down * size(1) + y) * size(0) + x;
  const int64_t width = std::min<int64_t>(size(0) - x, kPatchSide);
  const int64_t height = std::min<int64_t>(size(1) - y, kPatchSide);

  patch_.assign(item_, item_ + item_size_);
  patch_[program_.size_word(0)] = width;
  patch_[program_.size_word(1)] = height;
  const Cursor cursor(program_, item_, corner);
  for (int k = 0; const OperandFormat& operand : program_.operands) {
    patch_[Program::field_word(k)] += cursor.offset(cursor.strides(k)) * operand.bytes();
    ++k;
  }
  const uint64_t* const whole = std::exchange(item_, patch_.data());
  run_elements(0, width * height);
  item_ = whole;
}

void FlatInterpreter::run(uint32_t first_chunk, uint32_t end_chunk) {
  using Kind = Program::Kind;
  size_t item = item_of(launch_, first_chunk);
  for (uint32_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    if (item + 1 < launch_.items && launch_.table[item + 1] == chunk) ++item;
    const uint64_t* const words = words_of(launch_, item, item_size_);
    chunk_ = chunk - launch_.table[item];
    const Place place = place_of(launch_, words, chunk_);
    if (std::exchange(item_, words) != words || routine_.head_by_chunk)
      skipped_ = !machine_.run_head(place);
    if (skipped_) continue;
    const auto count = static_cast<int64_t>(item_[Program::kCountWord]);
    const auto begin = static_cast<int64_t>(chunk_) * kSumChunk;
    if (program_.walk.in_patches) {
      run_patch();
    } else if (program_.kind != Kind::Scalars) {
      run_elements(begin, program_.kind == Kind::Fold ? count : std::min(count, begin + kSumChunk));
    }
    evaluate_scalars(program_.graph, routine_.tail, place, machine_.values);
  }
}

}  // namespace lanewise::cpu
