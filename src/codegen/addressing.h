// Prints how a workgroup finds its item in the table, and how vectors lie in memory and in words.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "codegen/writer.h"
#include "ir/program.h"

namespace lanewise {

/// Declares `item` and `host`, where the item's words and its host words start, and `chunk`.
void find_item(const Program& program, Writer& out);

/// The type of a strided item's indices and offsets.
inline std::string_view index_type(const Walk& walk) { return walk.wide ? "i64" : "i32"; }

/// Declares a word of the item as an index.
void read_index(const Program& program, Writer& out, std::string_view name, int word);

/// Declares `size0`, `divider0` and so on; and for operand 3 `address3`, `stride3_0` and so on.
void read_layout(const Program& program, Writer& out);

/// `value / size`, by the size's divider where the index has 32 bits.
std::string quotient(const Walk& walk, std::string_view value, std::string_view size,
                     std::string_view divider);

/// Takes the index `rest` apart into coordinates, from one dimension outward, and adds them to
/// `offset3` and the like. `suffix` follows each such name.
void add_offsets(const Program& program, Writer& out, int first_dimension,
                 const std::vector<int>& operands, std::string_view suffix);

/// A vector of one operand, held in an array of u32 as it lies in memory. That takes fewer
/// registers than its elements would, and it moves in one instruction.
struct Packed {
  Packed(const Program& program, int operand)
      : element_bits(program.operands[operand].bits),
        bytes(program.walk.vector * element_bits / 8),
        words(std::max((bytes + 3) / 4, 1)) {}

  /// The bits of element `j`.
  std::string get(std::string_view array, std::string_view j) const;
  /// The elements must be set in order.
  void set(Writer& out, std::string_view array, std::string_view j, std::string_view bits) const;

  /// Whether vectors from this address on can move whole.
  std::string is_aligned(std::string_view address) const;
  void load(Writer& out, std::string_view array, std::string_view address) const;
  void store(Writer& out, std::string_view array, std::string_view address) const;

  int element_bits;
  /// Of the vector. Only one of nibbles may be shorter than a word.
  int bytes;
  int words;
};

/// What holds one element's bits.
inline std::string_view word_name(int bytes) { return bytes == 8 ? "u64" : "u32"; }

}  // namespace lanewise
