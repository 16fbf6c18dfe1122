// What both interpreters run on: a routine's registers, and copies between tiles and tensors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <utility>

#include "backends/cpu/compiler.h"
#include "core/backend.h"

namespace lanewise::cpu {

inline constexpr size_t kLine = 64;

inline std::byte* pointer(uint64_t address) { return reinterpret_cast<std::byte*>(address); }

/// Calls `visit` with an unsigned zero of this size.
template <class Visitor>
void with_size(int bytes, Visitor visit) {
  switch (bytes) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    default: return visit(uint64_t{});
  }
}

/// The tensor may be at any byte address.
template <bool kToTensor, class T>
[[gnu::always_inline]] inline void copy_run(T* tile, std::byte* tensor, int64_t stride,
                                            int64_t count) {
  const auto copy = [&](int64_t first, int64_t elements) {
    std::byte* const place = tensor + first * stride * int64_t{sizeof(T)};
    kToTensor ? std::memcpy(place, tile + first, elements * sizeof(T))
              : std::memcpy(tile + first, place, elements * sizeof(T));
  };
  if (stride == 1) {
    copy(0, count);
  } else if (!kToTensor && stride == 0 && count > 0) {
    copy(0, 1);
    std::fill_n(tile, count, T{*tile});
  } else {
    for (int64_t i = 0; i < count; ++i) copy(i, 1);
  }
}

/// The same for several runs, which lie `row_stride` apart in the tensor.
template <bool kToTensor, class T>
void copy_rows(T* tile, std::byte* tensor, int64_t stride, int64_t count, int64_t row_stride,
               int64_t rows) {
  const auto each_row = [&](auto step, auto length) {
    for (int64_t row = 0; row < rows; ++row) {
      copy_run<kToTensor>(tile + row * length, tensor + row * row_stride * int64_t{sizeof(T)}, step,
                          length);
    }
  };
  if (count == 1) return copy_run<kToTensor>(tile, tensor, row_stride, rows);
  if (row_stride == count * stride) return copy_run<kToTensor>(tile, tensor, stride, rows * count);
  // The halves of a small head of attention. A call of memcpy would cost more than the copy.
  constexpr std::integral_constant<int64_t, 1> kDense;
  if (stride == 1 && count == 16) return each_row(kDense, std::integral_constant<int64_t, 16>());
  each_row(stride, count);
}

/// This thread's memory, which it keeps from launch to launch. There is one user at a time.
class Arena {
 public:
  explicit Arena(size_t bytes);

  /// What `take` uses up: whole cache lines.
  template <class T>
  static constexpr size_t bytes_of(size_t count) {
    return (count * sizeof(T) + kLine - 1) / kLine * kLine;
  }

  template <class T = std::byte>
  T* take(size_t count) {
    return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes_of<T>(count)));
  }

 private:
  std::byte* next_;
};

/// The bytes from one buffer of a tile to the next. The odd number of extra lines keeps them from
/// sharing cache sets.
constexpr size_t buffer_pitch(size_t tile) { return tile * 8 + 21 * kLine; }

/// Where in a launch a thread is.
struct Place {
  const uint64_t* fields = nullptr;
  const uint64_t* host_words = nullptr;
  uint64_t chunk = 0;
};

/// The item that a chunk belongs to, and its words.
size_t item_of(const Launch& launch, uint32_t chunk);
inline const uint64_t* words_of(const Launch& launch, size_t item, size_t item_size) {
  return launch.table.data() + launch.items + item * item_size;
}
inline Place place_of(const Launch& launch, const uint64_t* words, uint64_t chunk = 0) {
  return {words + Program::field_word(0), launch.table.data() + words[Program::kHostWordsWord],
          chunk};
}

/// Computes scalar nodes one by one, into `values`. False if one of them is a Skip that holds.
bool evaluate_scalars(const Graph& graph, std::span<const Id> nodes, const Place& place,
                      uint64_t* values);

/// Sets the flag of a Raise if its condition holds for one of `count` elements.
void raise_flag(const Node& raise, const std::byte* conditions, size_t count,
                const uint64_t* values);

class Machine {
 public:
  /// What it takes from an arena. The buffers are apart, since machines that take turns share them.
  static size_t bytes_for(const Routine& routine);

  Machine(const Routine& routine, std::byte* buffers, Arena& arena);

  /// Computes what is the same for all the elements of a chunk. False if they are skipped.
  bool run_head(const Place& place);

  std::byte* buffer(int index) const { return buffers_ + index * buffer_pitch(routine_->tile); }

  /// By node. `values` has the scalars, and may be read at kNone.
  Register* registers;
  uint64_t* values;

 private:
  const Routine* routine_;
  std::byte* buffers_;
};

}  // namespace lanewise::cpu
