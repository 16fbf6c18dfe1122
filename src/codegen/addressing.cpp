#include "codegen/addressing.h"

#include <algorithm>
#include <utility>

namespace lanewise {
namespace {

/// The most that one instruction moves.
constexpr int kVectorWords = 4;

}  // namespace

void find_item(const Program& program, Writer& out) {
  using Kind = Program::Kind;
  if (program.kind == Kind::Scalars) {
    out.line("u32 place = WORKGROUP * ", kWorkgroup, "u + THREAD;");
    out.line("if (place >= ITEMS) return;");
  } else if (program.walk.single || program.kind == Kind::Fold) {
    out.line("u32 place = WORKGROUP;");
    out.line("u32 chunk = ", program.kind == Kind::Fold ? "0u" : "place", ";");
  } else {
    // A binary search among the items' first chunks.
    out.line("u32 place = 0u;");
    out.open("for (u32 span = ITEMS; span > 1u; span -= span / 2u)");
    out.line("if (TO(u32, TABLE(place + span / 2u)) <= WORKGROUP) place += span / 2u;");
    out.close();
    out.line("u32 chunk = WORKGROUP - TO(u32, TABLE(place));");
  }
  if (program.walk.single) {
    out.line("const u32 item = 1u;");
    out.line("const u32 host = ", 1 + program.item_words(), "u;");
  } else {
    out.line("u32 item = ITEMS + place * ", program.item_words(), "u;");
    out.line("u32 host = TO(u32, TABLE(item + ", Program::kHostWordsWord, "u));");
  }
}

void read_index(const Program& program, Writer& out, std::string_view name, int word) {
  const std::string_view type = index_type(program.walk);
  out.line(type, " ", name, " = TO(", type, ", TABLE(item + ", word, "u));");
}

void read_layout(const Program& program, Writer& out) {
  for (int d = 0; d < program.walk.rank; ++d) {
    read_index(program, out, text("size", d), program.size_word(d));
    out.line("u64 divider", d, " = TABLE(item + ", program.divider_word(d), "u);");
  }
  for (int k = 0; std::cmp_less(k, program.operands.size()); ++k) {
    out.line("u64 address", k, " = TABLE(item + ", Program::field_word(k), "u);");
    for (int d = 0; program.walk.access[k] != Access::Dense && d < program.walk.rank; ++d) {
      read_index(program, out, text("stride", k, "_", d), program.stride_word(k, d));
    }
  }
}

std::string quotient(const Walk& walk, std::string_view value, std::string_view size,
                     std::string_view divider) {
  if (walk.wide) return text(value, " / ", size);
  return text("TO(i32, (mulhi(TO(u32, ", value, "), TO(u32, ", divider, ")) + TO(u32, ", value,
              ")) >> TO(u32, ", divider, " >> 32))");
}

void add_offsets(const Program& program, Writer& out, int first_dimension,
                 const std::vector<int>& operands, std::string_view suffix) {
  const Walk& walk = program.walk;
  for (int d = first_dimension; d < walk.rank; ++d) {
    out.line(index_type(walk), " outer", d, " = ",
             d + 1 == walk.rank ? text("TO(", index_type(walk), ", 0)")
                                : quotient(walk, "rest", text("size", d), text("divider", d)),
             ";");
    for (const int k : operands) {
      const int shift = d == walk.units.square_dimension ? program.operands[k].extents.height : 0;
      out.line("offset", k, suffix, " += (rest - outer", d, " * size", d,
               shift == 0 ? "" : text(" >> ", shift), ") * stride", k, "_", d, ";");
    }
    out.line("rest = outer", d, ";");
  }
}

std::string Packed::get(std::string_view array, std::string_view j) const {
  if (element_bits == 32) return text(array, "[", j, "]");
  if (element_bits == 64) {
    return text("(TO(u64, ", array, "[2u * ", j, " + 1u]) << 32 | TO(u64, ", array, "[2u * ", j,
                "]))");
  }
  const int in_word = 32 / element_bits;
  return text("(", array, "[", j, " / ", in_word, "u] >> (", j, " % ", in_word, "u * ",
              element_bits, "u) & 0x", std::string(element_bits / 4, 'f'), "u)");
}

void Packed::set(Writer& out, std::string_view array, std::string_view j,
                 std::string_view bits) const {
  if (element_bits == 32) return out.line(array, "[", j, "] = ", bits, ";");
  if (element_bits == 64) {
    out.line(array, "[2u * ", j, "] = TO(u32, ", bits, ");");
    return out.line(array, "[2u * ", j, " + 1u] = TO(u32, ", bits, " >> 32);");
  }
  const std::string word = text(array, "[", j, " / ", 32 / element_bits, "u]");
  const std::string place = text(j, " % ", 32 / element_bits, "u");
  out.line(word, " = (", place, " == 0u ? 0u : ", word, ") | ", bits, " << (", place, " * ",
           element_bits, "u);");
}

std::string Packed::is_aligned(std::string_view address) const {
  return text("(TO(u32, ", address, ") & ", std::min(bytes, 4 * kVectorWords) - 1, "u) == 0u");
}

void Packed::load(Writer& out, std::string_view array, std::string_view address) const {
  constexpr std::string_view kMembers = "xyzw";
  const int width = std::min(words, kVectorWords);
  if (width == 1) return out.line(array, "[0] = load", bytes, "(", address, ");");
  for (int word = 0; word < words; word += width) {
    out.line("u32x", width, " words", word, " = load_x", width, "(", address, " + U64(", 4 * word,
             "));");
    for (int w = 0; w < width; ++w) {
      out.line(array, "[", word + w, "] = words", word, ".", kMembers.substr(w, 1), ";");
    }
  }
}

void Packed::store(Writer& out, std::string_view array, std::string_view address) const {
  const int width = std::min(words, kVectorWords);
  for (int word = 0; word < words; word += width) {
    std::string values;
    for (int w = 0; w < width; ++w) values += text(", ", array, "[", word + w, "]");
    out.line(width == 1 ? text("store", bytes) : text("store_x", width), "(", address, " + U64(",
             4 * word, ")", values, ");");
  }
}

}  // namespace lanewise
