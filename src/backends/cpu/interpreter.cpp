#include "backends/cpu/interpreter.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "lanewise/kernel.h"

namespace lanewise::cpu {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kUniformBytes = kPack * 8;
// The odd number of extra lines keeps the buffers from sharing cache sets.
constexpr size_t kBufferGap = 21 * kLine;
/// The lanes, and room to set one pack of them aside.
constexpr size_t kLanesBytes = (kSumLanes + kPack) * 8 + kLine;

struct alignas(kLine) Line {
  std::array<std::byte, kLine> bytes;
};

template <class T>
T* thread_memory(size_t count) {
  thread_local std::vector<T> memory;
  if (memory.size() < count) memory.resize(count);
  return memory.data();
}

std::byte* pointer(uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <class Visitor>
void with_size(int bytes, Visitor visit) {
  switch (bytes) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    default: return visit(uint64_t{});
  }
}

/// A place in a strided row, which moves a run of the innermost dimension at a time.
class Cursor {
 public:
  Cursor(const Program& program, const uint64_t* row, int operand, int64_t index)
      : sizes_(reinterpret_cast<const int64_t*>(row + program.size_word(0))),
        strides_(reinterpret_cast<const int64_t*>(row + program.stride_word(operand, 0))),
        rank_(program.walk.rank) {
    for (int d = 0; d < rank_; ++d) {
      place_[d] = index % size(d);
      index /= size(d);
      offset_ += place_[d] * strides_[d];
    }
  }

  int64_t offset() const { return offset_; }
  int64_t stride() const { return strides_[0]; }
  size_t run() const { return size(0) - place_[0]; }

  void next_run() {
    offset_ -= std::exchange(place_[0], 0) * strides_[0];
    for (int d = 1; d < rank_; ++d) {
      offset_ += strides_[d];
      if (++place_[d] < size(d)) return;
      offset_ -= std::exchange(place_[d], 0) * strides_[d];
    }
  }

 private:
  int64_t size(int d) const { return sizes_[ptrdiff_t{2} * d]; }

  const int64_t* sizes_;
  const int64_t* strides_;
  int rank_;
  int64_t offset_ = 0;
  std::array<int64_t, kMaxRank> place_;
};

/// Where `count` elements of a strided row lie, if they follow one another.
[[gnu::noinline]] std::optional<int64_t> offset_of_run(const Program& program, const uint64_t* row,
                                                       int operand, int64_t begin, size_t count) {
  const Cursor cursor(program, row, operand, begin);
  if (cursor.stride() != 1 || cursor.run() < count) return std::nullopt;
  return cursor.offset();
}

/// The tensor may be at any byte address.
template <bool kToTensor, class T>
void copy_run(T* tile, std::byte* tensor, int64_t stride, int64_t count) {
  const auto copy = [&](int64_t first, int64_t elements) {
    std::byte* const place = tensor + first * stride * int64_t{sizeof(T)};
    kToTensor ? std::memcpy(place, tile + first, elements * sizeof(T))
              : std::memcpy(tile + first, place, elements * sizeof(T));
  };
  if (stride == 1) {
    copy(0, count);
  } else if (!kToTensor && stride == 0) {
    copy(0, 1);
    std::fill_n(tile, count, T{*tile});
  } else {
    for (int64_t i = 0; i < count; ++i) copy(i, 1);
  }
}

}  // namespace

Interpreter::Interpreter(const Routine& routine, const Launch& launch, int64_t chunk_size,
                         bool streams)
    : routine_(routine),
      program_(routine.program),
      launch_(launch),
      chunk_size_(chunk_size),
      row_size_(program_.item_words()),
      buffer_bytes_(routine.tile * 8 + kBufferGap),
      arena_(thread_memory<Line>((routine.buffers * buffer_bytes_ +
                                  routine.reductions.size() * kLanesBytes +
                                  routine.uniforms.size() * kUniformBytes) /
                                     kLine +
                                 1)
                 ->bytes.data()),
      shares_(thread_memory<Share>(routine.body.size())),
      registers_(thread_memory<Register>(routine.registers)),
      values_(thread_memory<uint64_t>(program_.graph.size() + 1) + 1),  // kNone can be read
      square_(program_.walk.tiled ? row_size_ : 0) {
  for (const auto& [id, index, bytes] : routine.buffered) {
    registers_[id] = {buffer(index), kPack * bytes};
  }
  std::byte* next = lanes(routine.reductions.size());
  for (const auto& uniform : routine.uniforms) {
    registers_[uniform.id] = {std::exchange(next, next + kUniformBytes), 0};
  }
  share_prefetches(streams);
  if (routine.code != kNone) {
    auto* codes = reinterpret_cast<uint32_t*>(registers_[routine.code].data);
    std::iota(codes, codes + kCodes, 0);
  }
}

std::byte* Interpreter::buffer(int index) const { return arena_ + index * buffer_bytes_; }

std::byte* Interpreter::lanes(size_t reduction) const {
  return buffer(routine_.buffers) + reduction * kLanesBytes;
}

void Interpreter::evaluate_all(const std::vector<Id>& nodes) {
  const Graph& graph = program_.graph;
  for (const Id id : nodes) {
    const Node& node = graph[id];
    const auto [a, b, c] = node.in;
    uint64_t& value = values_[id];
    switch (node.op) {
      case Op::Constant: value = node.imm; break;
      case Op::RowWord: value = row_[Program::column_word(static_cast<int>(node.imm))]; break;
      case Op::GroupWord: value = launch_.table[row_[Program::kGroupWord] + node.imm]; break;
      case Op::Chunk: value = chunk_; break;
      case Op::IndexHigh: value = chunk_ * chunk_size_ >> 32; break;
      case Op::Skip: skipped_ = values_[a] != 0; break;
      case Op::Read:
        value = 0;
        std::memcpy(&value, pointer(values_[a]), size_of(node.type));
        break;
      case Op::Write:
        if (values_[c] != 0) std::memcpy(pointer(values_[a]), &values_[b], size_of(node.type));
        break;
      default: value = evaluate(node, graph[a].type, values_[a], values_[b], values_[c]);
    }
  }
}

void Interpreter::run_head() {
  evaluate_all(routine_.head);
  for (const auto& uniform : routine_.uniforms) {
    const bool is_predicate = program_.graph[uniform.id].type == DType::Bool;
    const uint64_t bits = is_predicate ? -values_[uniform.id] : values_[uniform.id];
    with_size(uniform.bytes, [&]<class T>(T) {
      std::fill_n(reinterpret_cast<T*>(registers_[uniform.id].data), kPack, static_cast<T>(bits));
    });
  }
  for (const Step& step : routine_.table) step.run(step, registers_, kCodes / kPack, {arena_, 0});
}

inline std::byte* Interpreter::contiguous(int operand, int64_t begin, size_t count) const {
  const int bytes = program_.operands[operand];
  if ((address(operand) & (bytes - 1)) != 0) return nullptr;  // steps need aligned elements
  std::byte* const tensor = pointer(address(operand));
  if (program_.walk.access[operand] == Access::Dense) return tensor + begin * bytes;
  const std::optional<int64_t> offset = offset_of_run(program_, row_, operand, begin, count);
  return offset ? tensor + *offset * bytes : nullptr;
}

template <bool kToTensor>
void Interpreter::transfer(int operand, int64_t begin, size_t count, std::byte* tile) const {
  with_size(program_.operands[operand], [&]<class T>(T) {
    constexpr int64_t kBytes = sizeof(T);
    std::byte* const tensor = pointer(address(operand));
    auto* next = reinterpret_cast<T*>(tile);
    if (program_.walk.access[operand] == Access::Dense) {
      return copy_run<kToTensor>(next, tensor + begin * kBytes, 1, count);
    }
    for (Cursor cursor(program_, row_, operand, begin); count > 0; cursor.next_run()) {
      const size_t run = std::min(cursor.run(), count);
      copy_run<kToTensor>(next, tensor + cursor.offset() * kBytes, cursor.stride(), run);
      next += run;
      count -= run;
    }
  });
}

void Interpreter::run_body(int64_t begin, size_t packs) {
  const Share* share = shares_;
  for (const Step& step : routine_.body) {
    const uint64_t next = address(share->operand) + begin * share->bytes + share->offset;
    step.run(step, registers_, packs, {pointer(next), share->advance});
    ++share;
  }
}

// Each step prefetches a piece of a later tile, so that the requests are spread evenly in time.
void Interpreter::share_prefetches(bool streams) {
  constexpr size_t kNearest = 1024;
  std::array<int, 2 * kMaxParameters> dense;
  size_t count = 0;
  for (int k = 0; streams && std::cmp_less(k, program_.operands.size()); ++k) {
    if (program_.walk.access[k] == Access::Dense) dense[count++] = k;
  }
  const size_t steps = routine_.body.size();
  const size_t tile = routine_.tile;
  std::fill_n(shares_, steps, Share{});
  for (size_t i = 0; count > 0 && i < steps; ++i) {
    const int operand = dense[i % count];
    const size_t bytes = program_.operands[operand];
    const size_t pieces = (steps - i % count + count - 1) / count;
    const size_t piece = tile * bytes / pieces;
    const size_t distance = steps == 1 ? kNearest : std::max(2 * tile, kNearest);
    shares_[i] = {operand, bytes, distance * bytes + i / count * piece,
                  (piece * kPack + tile - 1) / tile};
  }
}

// What a last pack holds past the elements must not reach a reduction.
template <bool kBack>
void Interpreter::set_lanes_aside(size_t count) const {
  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    const auto [data, advance] = registers_[reduction.node];
    const size_t bytes = advance / kPack;
    std::byte* const past = data + count * bytes;
    std::byte* const aside = lanes(k++) + kSumLanes * bytes;
    std::memcpy(kBack ? past : aside, kBack ? aside : past, (kPack - count % kPack) * bytes);
  }
}

void Interpreter::run_tile(int64_t begin, size_t count) {
  // Steps take whole packs, so the end of a tensor goes through the buffers.
  const bool whole = count % kPack == 0;
  for (const auto& load : routine_.loads) {
    std::byte*& data = registers_[load.from.id].data;
    data = whole ? contiguous(load.operand, begin, count) : nullptr;
    if (data != nullptr) continue;
    data = buffer(load.from.buffer);
    transfer<false>(load.operand, begin, count, data);
  }
  for (const auto& store : routine_.stores) {
    const auto is_output = [&](int operand) { return address(operand) == address(store.operand); };
    const bool is_safe = whole && std::ranges::none_of(store.read_later, is_output);
    std::byte* const direct = is_safe ? contiguous(store.operand, begin, count) : nullptr;
    registers_[store.from.id].data = direct != nullptr ? direct : buffer(store.from.buffer);
  }
  if (routine_.index != kNone) {
    auto* const index = reinterpret_cast<uint32_t*>(registers_[routine_.index].data);
    std::iota(index, index + count, static_cast<uint32_t>(begin));
  }

  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    const size_t bytes = size_of(program_.graph[reduction.node].type);
    registers_[reduction.node] = {lanes(k++) + begin % kSumLanes * bytes, kPack * bytes};
  }

  if (!whole) set_lanes_aside<false>(count);
  run_body(begin, (count + kPack - 1) / kPack);
  if (!whole) set_lanes_aside<true>(count);

  for (const auto& [node, condition] : routine_.raises) {
    const auto* on = reinterpret_cast<const uint32_t*>(registers_[condition].data);
    if (std::accumulate(on, on + count, 0U, std::bit_or()) == 0) continue;
    const Node& raise = program_.graph[node];
    with_size(size_of(raise.type), [&]<class T>(T) {
      __atomic_store_n(reinterpret_cast<T*>(pointer(values_[raise.in[0]])),
                       static_cast<T>(values_[raise.in[1]]), __ATOMIC_RELAXED);
    });
  }
  for (const auto& store : routine_.stores) {
    std::byte* const data = registers_[store.from.id].data;
    if (data == buffer(store.from.buffer)) transfer<true>(store.operand, begin, count, data);
  }
}

void Interpreter::run_elements(int64_t begin, int64_t end) {
  // Lanes past the elements would only add zeros.
  const size_t used = std::bit_ceil<size_t>(std::min<int64_t>(end - begin, kSumLanes));
  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    std::memset(lanes(k++), 0, used * size_of(program_.graph[reduction.node].type));
  }
  while (begin < end) {
    constexpr int64_t kWorthCopying = 256;
    int64_t count = std::min(end - begin, static_cast<int64_t>(routine_.tile));
    if (count > kWorthCopying) count -= count % int64_t{kPack};
    run_tile(begin, count);
    begin += count;
  }
  for (size_t k = 0; const auto& reduction : routine_.reductions) {
    values_[reduction.node] = reduction.fold(lanes(k++), used);
  }
}

// A square of a tiled walk is a small row of its own, whose lines stay in the caches.
void Interpreter::run_square() {
  const auto size = [&](int d) { return static_cast<int64_t>(row_[program_.size_word(d)]); };
  const auto chunk = static_cast<int64_t>(chunk_);
  const int64_t across = (size(0) + kTileSide - 1) / kTileSide;
  const int64_t down = (size(1) + kTileSide - 1) / kTileSide;
  const int64_t x = chunk % across * kTileSide;
  const int64_t y = chunk / across % down * kTileSide;
  const int64_t corner = (chunk / across / down * size(1) + y) * size(0) + x;
  const int64_t width = std::min<int64_t>(size(0) - x, kTileSide);
  const int64_t height = std::min<int64_t>(size(1) - y, kTileSide);

  square_.assign(row_, row_ + row_size_);
  square_[program_.size_word(0)] = width;
  square_[program_.size_word(1)] = height;
  for (int k = 0; const int bytes : program_.operands) {
    square_[Program::column_word(k)] += Cursor(program_, row_, k, corner).offset() * bytes;
    ++k;
  }
  const uint64_t* const whole = std::exchange(row_, square_.data());
  run_elements(0, width * height);
  row_ = whole;
}

void Interpreter::run(uint32_t first_chunk, uint32_t end_chunk) {
  const std::span firsts = launch_.table.first(launch_.items);
  size_t row = std::ranges::upper_bound(firsts, first_chunk) - firsts.begin() - 1;
  for (uint32_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    if (row + 1 < firsts.size() && firsts[row + 1] == chunk) ++row;
    const uint64_t* const words = launch_.table.data() + firsts.size() + row * row_size_;
    chunk_ = chunk - firsts[row];
    if (std::exchange(row_, words) != words || routine_.head_by_chunk) run_head();
    if (skipped_) continue;
    const auto count = static_cast<int64_t>(row_[Program::kCountWord]);
    const auto begin = static_cast<int64_t>(chunk_) * chunk_size_;
    if (program_.walk.tiled) {
      run_square();
    } else if (program_.has_elements) {
      run_elements(begin, program_.whole_rows ? count : std::min(count, begin + chunk_size_));
    }
    evaluate_all(routine_.tail);
  }
}

}  // namespace lanewise::cpu
