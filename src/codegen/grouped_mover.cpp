#include "codegen/grouped_mover.h"

#include <algorithm>
#include <utility>

#include "codegen/expression.h"
#include "ir/machine_type.h"

namespace lanewise {

using Cut = Program::Cut;

GroupedMover::GroupedMover(const Program& program, Writer& out)
    : program_(program), units_(program.walk.units), out_(out), column_("x[r] + " + index("j")) {}

GroupedMover::Loop GroupedMover::loop_of(Scope scope) const {
  if (scope.is_scalar()) return Loop::None;
  if (!scope.is_local()) return Loop::Element;
  return scope.extents.contains(units_.extents) ? Loop::Unit : Loop::Vector;
}

bool GroupedMover::is_per_unit(int operand) const {
  return loop_of(Scope::group(program_.operands[operand].extents)) == Loop::Unit;
}

void GroupedMover::find_task() {
  const Walk& walk = program_.walk;
  const std::string_view type = index_type(walk);
  read_layout(program_, out_);
  read_index(program_, out_, "tasks", Program::kCountWord);
  for (const auto& [name, word] : {std::pair("height", Cut::Height),
                                   {"planes", Cut::Planes},
                                   {"band_rows", Cut::Band},
                                   {"across", Cut::Across},
                                   {"down", Cut::Down}}) {
    read_index(program_, out_, name, program_.cut_word(word));
  }
  const auto divider = [&](Cut word) {
    return text("TABLE(item + ", program_.cut_word(word), "u)");
  };
  const bool is_row = units_.extents.width == Extents::kWhole;
  out_.line("u32 lane = THREAD % ", units_.threads, "u;");
  // A workgroup has at least one task. What plainly does not depend on the thread is computed once.
  out_.line(type, " task = ", index("chunk"), " * ", kWorkgroup / units_.threads, " + ",
            is_alone() ? "0" : index(text("THREAD / ", units_.threads, "u")), ";");
  out_.line("bool has_task = ", is_alone() ? "true" : "task < tasks", ";");
  out_.line("if (!has_task) task = 0;");
  out_.line(type, " stripe = ",
            is_row ? "task" : quotient(walk, "task", "across", divider(Cut::AcrossDivider)), ";");
  out_.line(type, " plane = ", quotient(walk, "stripe", "down", divider(Cut::DownDivider)), ";");
  out_.line(type, " band = stripe - plane * down;");
  out_.line(type, " x0 = ",
            is_row ? "0" : text("(task - stripe * across) << ", int{units_.extents.width}), ";");
  out_.line(type, " y0 = band * band_rows;");
}

// All of a workgroup's threads must take as many turns, since they meet at barriers.
std::string GroupedMover::has_turn() const {
  return text("row < band_rows && ", is_alone() ? "y0 + " : "", "row < height");
}

void GroupedMover::place_units() {
  const std::string_view type = index_type(program_.walk);
  std::vector<int> operands;
  for (int k = 0; std::cmp_less(k, program_.operands.size()); ++k) {
    if (is_repeated(k)) continue;
    out_.line(type, " offset", k, "[", units_.rows, "];");
    operands.push_back(k);
  }
  out_.line("bool has_row[", units_.rows, "];");
  out_.unrolled("u", units_.rows);
  out_.line("has_row[u] = ", is_alone() ? "u == 0u || " : "has_task && ", "y0 + row + ", index("u"),
            " < height;");
  out_.line(type, " rest = plane * height + y0 + row + ", index("u"), ";");
  for (const int k : operands) out_.line("offset", k, "[u] = 0;");
  add_offsets(program_, out_, 1, operands, "[u]");
  out_.close();
}

void GroupedMover::place_vectors(std::string_view start) {
  const std::string_view type = index_type(program_.walk);
  const int width = units_.extents.width;
  out_.line(type, " x[", units_.vectors, "];");
  if (is_square()) out_.line(type, " dy[", units_.vectors, "];");
  out_.unrolled("r", units_.vectors);
  out_.line(type, " at = ", start, " + ",
            index(text("(r * ", units_.threads, "u + lane) * ", program_.walk.vector, "u")), ";");
  // A square's elements count row by row.
  if (is_square()) out_.line("dy[r] = at >> ", width, ";");
  out_.line("x[r] = x0 + ", is_square() ? text("(at & ", (int64_t{1} << width) - 1, ")") : "at",
            ";");
  out_.close();
}

std::string GroupedMover::unit_length() const {
  const auto [width, height, outer] = units_.extents;
  return width == Extents::kWhole ? "size0" : text("(", index("1"), " << ", width + height, ")");
}

GroupedMover::Reach GroupedMover::reach(std::string_view has_row) const {
  if (units_.is_filled) return {std::string(has_row), std::string(has_row)};
  const std::string row = text(has_row, is_square() ? " && y0 + dy[r] < height && " : " && ");
  const std::string vector = row + "x[r] < size0";
  return {vector, units_.has_whole_vectors ? vector : text(row, column_, " < size0")};
}

std::string GroupedMover::has_element() const { return reach("has_row[u]").has_element; }

std::string GroupedMover::offset(int operand, std::string_view column) const {
  const auto [width, height, outer] = program_.operands[operand].extents;
  if (is_repeated(operand)) return std::string(column);
  std::string sum = text("offset", operand, "[u]");
  if (is_square() && !is_per_unit(operand))
    sum += text(" + (dy[r] >> ", int{height}, ") * stride", operand, "_1");
  if (is_packed(operand)) return text(sum, " + ", column);
  if (width == Extents::kWhole) return sum;
  return text(sum, " + (", column, " >> ", int{width}, ") * stride", operand, "_0");
}

std::string GroupedMover::offset(int operand) const {
  return text("address", operand, " + TO(u64, TO(i64, ", offset(operand, column_), "))");
}

std::string GroupedMover::address(int operand, std::string_view column) const {
  if (is_nibble(operand))
    return text("address", operand, " + TO(u64, TO(i64, (", offset(operand, column), ") >> 1))");
  return text("address", operand, " + TO(u64, TO(i64, ", offset(operand, column), ")) * U64(",
              program_.operands[operand].bytes(), ")");
}

// A constant distance from the vector's address takes no registers.
std::string GroupedMover::element_address(int operand) const {
  if (!is_packed(operand)) return address(operand, column_);
  return text(address(operand, "x[r]"), " + TO(u64, j * ", program_.operands[operand].bits,
              "u / 8u)");
}

std::string GroupedMover::array(int operand, std::string_view name) const {
  return text(name, operand,
              is_repeated(operand)   ? "[r]"
              : is_per_unit(operand) ? "[u]"
                                     : text("[u * ", units_.vectors, "u + r]"));
}

std::string GroupedMover::loaded(int operand) const {
  if (is_packed(operand)) return Packed(program_, operand).get(array(operand), "j");
  return array(operand) + (access(operand) == Access::Gather ? "[j]" : "");
}

/// Gives the number of braces to close.
int GroupedMover::open_loops(int operand) {
  if (!is_repeated(operand)) out_.unrolled("u", units_.rows);
  if (!is_per_unit(operand)) out_.unrolled("r", units_.vectors);
  return is_repeated(operand) || is_per_unit(operand) ? 1 : 2;
}

int GroupedMover::count_vectors(int operand) const {
  return (is_repeated(operand) ? 1 : units_.rows) * (is_per_unit(operand) ? 1 : units_.vectors);
}

void GroupedMover::declare(int operand, std::string_view name) {
  out_.line("u32 ", name, operand, "[", count_vectors(operand), "][",
            Packed(program_, operand).words, "];");
}

void GroupedMover::for_each_word(int operand, std::string_view statement) {
  const int braces = open_loops(operand);
  out_.unrolled("w", Packed(program_, operand).words);
  out_.line(statement);
  out_.close(braces + 1);
}

void GroupedMover::load_elements(int operand) {
  const int bytes = program_.operands[operand].bytes();
  const bool is_one = access(operand) == Access::Splat;
  const int braces = open_loops(operand);
  if (!is_one) out_.unrolled("j", program_.walk.vector);
  const std::string has = is_per_unit(operand) ? "has_row[u]"
                          : is_one             ? reach(operand).has_vector
                                               : reach(operand).has_element;
  const std::string column = is_per_unit(operand) ? "x0" : is_one ? "x[r]" : column_;
  const std::string from = is_one ? address(operand, column) : element_address(operand);
  out_.line(word_name(bytes), " bits = ", has, " ? load", bytes, "(", from, ") : TO(",
            word_name(bytes), ", 0);");
  if (is_nibble(operand))
    out_.line("bits = bits >> (TO(u32, ", offset(operand, column), ") & 1u) * 4u & 0xfu;");
  if (is_packed(operand)) {
    Packed(program_, operand).set(out_, array(operand), "j", "bits");
  } else {
    out_.line(loaded(operand), " = bits;");
  }
  out_.close(braces + (is_one ? 0 : 1));
}

void GroupedMover::load_vectors(int operand) {
  const Packed packed(program_, operand);
  const int braces = open_loops(operand);
  for (int word = 0; word < packed.words; ++word) out_.line(array(operand), "[", word, "] = 0u;");
  out_.open("if (", reach(operand).has_vector, ")");
  packed.load(out_, array(operand), address(operand, "x[r]"));
  out_.close(braces + 1);
}

void GroupedMover::load(const std::vector<int>& operands) {
  std::vector<int> packed;
  std::vector<std::string> aligned;
  for (const int k : operands) {
    if (is_packed(k)) {
      declare(k, "in");
      aligned.push_back(Packed(program_, k).is_aligned(text("address", k)));
      packed.push_back(k);
    } else {
      out_.line(word_name(program_.operands[k].bytes()), " in", k, "[", count_vectors(k), "]",
                access(k) == Access::Gather ? text("[", program_.walk.vector, "]") : "", ";");
      load_elements(k);
    }
  }
  if (packed.empty()) return;
  out_.open("if (", join(aligned, " && "), ")");
  for (const int k : packed) load_vectors(k);
  out_.otherwise();
  for (const int k : packed) load_elements(k);
  out_.close();
}

void GroupedMover::begin_early_loads(const std::vector<int>& operands) {
  for (const int k : operands) {
    declare(k, "next");
    for_each_word(k, text(array(k, "next"), "[w] = 0u;"));
  }
}

// The inner scope hides this turn's names, so that the next turn is placed and loaded as any is.
void GroupedMover::load_early(const std::vector<int>& operands) {
  const std::string_view type = index_type(program_.walk);
  for (const int k : operands) {
    declare(k, "in");
    for_each_word(k, text(array(k), "[w] = ", array(k, "next"), "[w];"));
  }
  out_.line(type, " next_row = row + ", units_.rows, ";");
  out_.open();
  out_.line(type, " row = next_row;");
  out_.open("if (", has_turn(), ")");
  place_units();
  load(operands);
  for (const int k : operands) for_each_word(k, text(array(k, "next"), "[w] = ", array(k), "[w];"));
  out_.close(2);
}

void GroupedMover::forget(const std::vector<int>& operands) {
  for (const int k : operands) {
    if (is_packed(k)) for_each_word(k, text("FORGET(", array(k), "[w]);"));
  }
}

void GroupedMover::begin_prefetches(const std::vector<int>& operands, bool by_loading) {
  // With more dimensions no one stride leads to the next row.
  if (program_.walk.rank != 2) return;
  std::ranges::copy_if(operands, std::back_inserter(prefetched_),
                       [&](int k) { return access(k) == Access::Vector; });
  prefetches_by_loading_ = by_loading && !prefetched_.empty();
  if (!prefetches_by_loading_) return;
  out_.line("u32 arrived = 0u;");
  for (const int k : prefetched_) {
    out_.line("u32 early", k, "[", units_.rows, "][", units_.vectors, "];");
    const int braces = open_loops(k);
    out_.line("early", k, "[u][r] = 0u;");
    out_.close(braces);
  }
}

void GroupedMover::prefetch() {
  for (const int k : prefetched_) {
    const int rows = units_.rows_ahead > 0 ? units_.rows_ahead : units_.rows;
    const std::string ahead = address(k, text("x[r] + ", rows, " * stride", k, "_1"));
    std::string is_there =
        text(reach(k).has_vector, " && y0 + row + ", index("u"), " < height - ", rows);
    if (units_.rows_ahead == 0) is_there += text(" && row + ", rows, " < band_rows");
    const int braces = open_loops(k);
    if (prefetches_by_loading_) {
      // A thread waits for a load at its first use, so that comes a step later.
      out_.line("arrived |= early", k, "[u][r];");
      out_.line("if (", is_there, ") early", k, "[u][r] = load4((", ahead, ") & ~U64(3));");
    } else {
      out_.line("if (", is_there, ") PREFETCH(", ahead, ");");
    }
    out_.close(braces);
  }
}

// No compiler can tell that this store never happens, so the loads stay.
void GroupedMover::end_prefetches() {
  if (prefetches_by_loading_) out_.line("if (tasks < 0 && arrived == 1u) store4(address0, 0u);");
}

// The thread that holds a group's first element stores its value.
void GroupedMover::store_group(int operand, std::string_view bits, Loop within) {
  const auto [width, height, outer] = program_.operands[operand].extents;
  std::string is_first = is_per_unit(operand) ? "has_row[u] && lane == 0u"
                                              : text(reach(operand).has_vector, " && (x[r] & ",
                                                     (1 << width) - 1, ") == 0");
  if (is_per_unit(operand) && within != Loop::Unit) {
    is_first += " && r == 0u";
    // A later piece of a square may begin outside the tensor.
    if (!units_.is_resident) is_first += " && " + reach(operand).has_vector;
  }
  if (within == Loop::Element) is_first += " && j == 0u";
  out_.line("if (", is_first, ") store", program_.operands[operand].bytes(), "(",
            address(operand, is_per_unit(operand) ? "x0" : "x[r]"), ", ", bits, ");");
}

void GroupedMover::store_element(int operand, std::string_view bits) {
  out_.line("if (", has_element(), ") store", program_.operands[operand].bytes(), "(",
            element_address(operand), ", ", bits, ");");
}

// A vector starts at an even column, so its thread has both halves of each byte.
void GroupedMover::store_nibbles(int operand) {
  out_.open("if (j % 2u == 0u)");
  out_.line("u32 both = ", words(operand), "[j / 8u] >> (j % 8u * 4u);");
  store_element(operand, units_.has_whole_vectors
                             ? "both & 0xffu"
                             : text("both & (", column_, " + 1 < size0 ? 0xffu : 0xfu)"));
  out_.close();
}

void GroupedMover::store_words(int operand) {
  const Packed packed(program_, operand);
  out_.open("if (", reach(operand).has_vector, ")");
  if (is_packed(operand)) {
    out_.open("if (", packed.is_aligned(text("address", operand)), ")");
    packed.store(out_, words(operand), address(operand, "x[r]"));
    out_.otherwise();
  }
  out_.unrolled("j", program_.walk.vector);
  if (is_nibble(operand)) {
    store_nibbles(operand);
  } else {
    store_element(operand, packed.get(words(operand), "j"));
  }
  out_.close(is_packed(operand) ? 3 : 2);
}

std::string GroupedMover::band_address(int operand, std::string_view column) const {
  return text("address", operand, " + (TO(u64, band * planes + plane) * TO(u64, size0) + TO(u64, ",
              column, ")) * U64(", program_.operands[operand].bytes(), ")");
}

void GroupedMover::load_band(int operand, std::string_view array, DType type) {
  const std::string bits = text("load", size_of(type), "(", band_address(operand, column_), ")");
  out_.unrolled("r", units_.vectors);
  out_.unrolled("j", program_.walk.vector);
  out_.line("if (", reach("has_task").has_element, ") ", array, " = ",
            reinterpret(bits, word_type(type), type), ";");
  out_.close(2);
}

void GroupedMover::store_band(int operand, std::string_view array, DType type) {
  const std::string bits = reinterpret(array, type, word_type(type));
  const Packed packed(program_, operand);
  const Reach has = reach("has_task");
  out_.unrolled("r", units_.vectors);
  if (is_packed(operand)) {
    out_.open("if (", has.has_vector, " && ", packed.is_aligned(text("address", operand)), ")");
    out_.line("u32 sums[", packed.words, "];");
    out_.unrolled("j", program_.walk.vector);
    packed.set(out_, "sums", "j", bits);
    out_.close();
    packed.store(out_, "sums", band_address(operand, "x[r]"));
    out_.otherwise();
  }
  out_.unrolled("j", program_.walk.vector);
  out_.line("if (", has.has_element, ") store", size_of(type), "(", band_address(operand, column_),
            ", ", bits, ");");
  out_.close(is_packed(operand) ? 3 : 2);
}

}  // namespace lanewise
