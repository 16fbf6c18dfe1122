// What sets one GPU language apart from the others.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "codegen/flaws.h"
#include "ir/program.h"

namespace lanewise {

/// A device function of one or more values.
struct Helper {
  std::string name;
  std::string definition;
};

/// The printer writes C over a small vocabulary, which the prelude and the entry define:
///
///     u32 i32 u64 i64 f32 f64, u32x2 u32x4    types; the vectors have members x, y, z and w
///     u8 u16                                  only for shared arrays
///     TO(type, x)  U64(digits)                a conversion; a 64-bit literal
///     as_f32 as_f64 bits_f32 bits_f64         between a float and its bits
///     div_f32 sqrt_f32 fma_f32 abs_f32 neg_f32, and the same for f64: all exact
///     mulhi(a, b)                             the high word of a product of u32
///     load1 load2 load4 load8, load_x2 load_x4       from a u64 address
///     store1 store2 store4 store8, store_x2 store_x4 (address, word, ...)
///     TABLE(i)  ITEMS  WORKGROUP  THREAD       the launch
///     EXACT  UNROLL  BARRIER()                no contraction; unroll a loop; a workgroup's barrier
///     SHARED(type, name, count)               a workgroup's array
///     PREFETCH(address)                       a hint, which may be nothing
///     FUNCTION                                opens the definition of a device function
///     SHUFFLE(word, distance)                 only with a subgroup: thread `THREAD ^ distance`'s
///     u32
struct Dialect {
  std::string_view prelude;
  /// The kernel's opening, through its brace. `shared` declares the workgroup's arrays, and
  /// `inline_words` is the size of a table that travels in the arguments, or zero.
  std::function<std::string(std::string_view shared, int inline_words)> entry;
  int max_inline_words = 0;
  /// The device's own way with a named node or a division. An empty name leaves it to lowering, or
  /// to the vocabulary.
  std::function<Helper(const Graph& graph, const Node& named)> native;
  /// What lowering is to correct.
  Flaws flaws{};
  /// How many neighbouring threads can shuffle. No result depends on it.
  int subgroup = 1;
  /// If the compiler can be held to Units::workgroups: what then follows the prelude. That defines
  /// FORGET(word), after which nothing that was computed from the word is reused. Without it,
  /// Units::is_tight and Units::loads_early are ignored too.
  std::function<std::string(int workgroups)> to_fit{};
  /// In place of PREFETCH: a word is loaded ahead, which takes a register.
  bool prefetches_by_loading = false;
  /// Gives a whole word of a node's results, of so many bits each, from an array of its first
  /// operands. It must turn zeros into zero. An empty name, or no function, leaves them to shifts.
  std::function<Helper(const Graph& graph, const Node& node, int bits)> word_of{};
};

struct Source {
  std::string text;
  int64_t chunk;
  /// Whether the table travels in the kernel's arguments.
  bool inline_table;
  /// A program without elements gives each thread an item.
  uint32_t chunks_per_workgroup;

  uint32_t workgroups(uint32_t chunks) const {
    return (chunks + chunks_per_workgroup - 1) / chunks_per_workgroup;
  }
};

/// The kernel is named "run".
Source print(const Program& program, const Dialect& dialect);

}  // namespace lanewise
