#include "codegen/mover.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "codegen/dialect.h"

namespace lanewise {
namespace {

constexpr int kVectorWords = 4;
constexpr std::string_view kMembers = "xyzw";

std::string_view word_name(int bytes) { return bytes == 8 ? "u64" : "u32"; }

}  // namespace

Mover::Mover(const Program& program, Writer& out)
    : program_(program), out_(out), index_type_(program.walk.wide ? "i64" : "i32") {
  int run_bytes = 0;
  for (Id id = 0; id < program.graph.size(); ++id) {
    const Node& node = program.graph[id];
    const auto operand = static_cast<int>(node.imm);
    if (node.op == Op::Store) stores_.push_back(operand);
    if (node.op != Op::Load) continue;
    loads_.push_back(operand);
    run_bytes += access(operand) == Access::Splat ? 0 : program.walk.vector * bytes(operand);
  }
  // Memory stays busy with 32 bytes in flight for each thread, or twice that if it writes little.
  const bool writes_little = std::ranges::all_of(stores_, [&](int k) { return bytes(k) == 1; });
  const int in_flight = writes_little ? 64 : 32;
  const int wanted = run_bytes == 0 ? 2 : std::max((in_flight + run_bytes - 1) / run_bytes, 2);
  runs_ =
      std::min<int>(std::bit_ceil<unsigned>(wanted), kSumChunk / kThreads / program.walk.vector);
  if (program.walk.tiled) runs_ = program.walk.vector;
}

int Mover::pass() const { return kThreads * runs_ * program_.walk.vector; }

bool Mover::is_packed(int operand) const {
  return access(operand) != Access::Splat && access(operand) != Access::Gather;
}

std::string Mover::is_aligned(int operand) const {
  return text("(TO(u32, address", operand, ") & ", 4 * std::min(words(operand), kVectorWords) - 1,
              "u) == 0u");
}

std::string Mover::has_run() const {
  return program_.walk.tiled ? "u < rows_left && columns_left > 0u"
                             : text("at + u * ", pass() / runs_, "u < left");
}

std::string Mover::has_element() const {
  return program_.walk.tiled ? "u < rows_left && j < columns_left"
                             : text("at + u * ", pass() / runs_, "u + j < left");
}

std::string Mover::address(int operand, std::string_view u, std::string_view j) const {
  const auto index = [&](std::string_view value) {
    return text("TO(", index_type_, ", ", value, ")");
  };
  const std::string size = text("U64(", bytes(operand), ")");
  const std::string in_run = text(" + TO(u64, ", j, ") * ", size);
  if (access(operand) == Access::Dense) {
    return text("first", operand, " + TO(u64, ", u, " * ", pass() / runs_, "u) * ", size, in_run);
  }
  const auto at = [&](const std::string& offset) {
    return text("address", operand, " + TO(u64, TO(i64, ", offset, ")) * ", size);
  };
  if (program_.walk.tiled) {
    return at(text("offset", operand, " + ", index(j), " * stride", operand, "_0 + ", index(u),
                   " * stride", operand, "_1"));
  }
  if (access(operand) == Access::Gather) return at(text("offset", operand));
  return at(text("offset", operand, "[", u, "]")) + in_run;
}

std::string Mover::packed(std::string_view words, int operand, std::string_view j) const {
  const int size = bytes(operand);
  if (size == 4) return text(words, "[", j, "]");
  if (size == 8) {
    return text("(TO(u64, ", words, "[2u * ", j, " + 1u]) << 32 | TO(u64, ", words, "[2u * ", j,
                "]))");
  }
  return text("(", words, "[", j, " / ", 4 / size, "u] >> (", j, " % ", 4 / size, "u * ", 8 * size,
              "u) & ", size == 1 ? "0xffu" : "0xffffu", ")");
}

void Mover::pack(std::string_view words, int operand, std::string_view j, const std::string& bits) {
  const int size = bytes(operand);
  if (size == 4) return out_.line(words, "[", j, "] = ", bits, ";");
  if (size == 8) {
    out_.line(words, "[2u * ", j, "] = TO(u32, ", bits, ");");
    return out_.line(words, "[2u * ", j, " + 1u] = TO(u32, ", bits, " >> 32);");
  }
  const std::string word = text(words, "[", j, " / ", 4 / size, "u]");
  const std::string place = text(j, " % ", 4 / size, "u");
  out_.line(word, " = (", place, " == 0u ? 0u : ", word, ") | ", bits, " << (", place, " * ",
            8 * size, "u);");
}

std::string Mover::loaded(int operand) const {
  const std::string in = text("in", operand);
  switch (access(operand)) {
    case Access::Splat: return in + "[u]";
    case Access::Gather: return in + "[u][j]";
    case Access::Transposed: return packed(in + "[j]", operand, "u");
    default: return packed(in + "[u]", operand, "j");
  }
}

void Mover::read_layout() {
  const auto read = [&](const std::string& name, int word) {
    out_.line(index_type_, " ", name, " = TO(", index_type_, ", TABLE(row + ", word, "u));");
  };
  for (int d = 0; d < program_.walk.rank; ++d) {
    read(text("size", d), program_.size_word(d));
    out_.line("u64 divider", d, " = TABLE(row + ", program_.divider_word(d), "u);");
  }
  for (int k = 0; std::cmp_less(k, program_.operands.size()); ++k) {
    out_.line("u64 address", k, " = TABLE(row + ", Program::column_word(k), "u);");
    for (int d = 0; access(k) != Access::Dense && d < program_.walk.rank; ++d) {
      read(text("stride", k, "_", d), program_.stride_word(k, d));
    }
  }
}

// Takes the index `rest` apart into coordinates, from one dimension outward.
void Mover::add_offsets(int first_dimension, const std::vector<int>& operands,
                        std::string_view suffix) {
  for (int d = first_dimension; d < program_.walk.rank; ++d) {
    const std::string quotient =
        d + 1 == program_.walk.rank ? text("TO(", index_type_, ", 0)")
        : program_.walk.wide        ? text("rest / size", d)
                                    : text("TO(i32, (mulhi(TO(u32, rest), TO(u32, divider", d,
                                           ")) + TO(u32, rest)) >> TO(u32, divider", d, " >> 32))");
    out_.line(index_type_, " outer", d, " = ", quotient, ";");
    for (const int k : operands) {
      out_.line("offset", k, suffix, " += (rest - outer", d, " * size", d, ") * stride", k, "_", d,
                ";");
    }
    out_.line("rest = outer", d, ";");
  }
}

// A thread takes a 4 by 4 square, and so transposes it in its registers. A warp is 8 squares by 4.
void Mover::place_tile() {
  const auto index = [&](std::string_view value) {
    return text("TO(", index_type_, ", ", value, ")");
  };
  out_.line("u32 across = TO(u32, (size0 + ", kTileSide - 1, ") / ", kTileSide, ");");
  out_.line("u32 down = TO(u32, (size1 + ", kTileSide - 1, ") / ", kTileSide, ");");
  out_.line(index_type_, " x = ", index("chunk % across"), " * ", kTileSide, " + ",
            index("(THREAD & 7u | THREAD >> 2 & 8u) * 4u"), ";");
  out_.line(index_type_, " y = ", index("chunk / across % down"), " * ", kTileSide, " + ",
            index("(THREAD >> 3 & 3u | THREAD >> 4 & 12u) * 4u"), ";");
  out_.line("u32 columns_left = x >= size0 ? 0u : size0 - x > 4 ? 4u : TO(u32, size0 - x);");
  out_.line("u32 rows_left = y >= size1 ? 0u : size1 - y > 4 ? 4u : TO(u32, size1 - y);");
  out_.line("bool full = columns_left == 4u && rows_left == 4u;");
  out_.line(index_type_, " rest = ", index("chunk / across / down"), ";");
  std::vector<int> all;
  for (int k = 0; std::cmp_less(k, program_.operands.size()); ++k) {
    out_.line(index_type_, " offset", k, " = x * stride", k, "_0 + y * stride", k, "_1;");
    all.push_back(k);
  }
  add_offsets(2, all, "");
}

void Mover::place_runs() {
  out_.line("u32 at = THREAD * ", program_.walk.vector, "u;");
  out_.line("bool full = left == ", pass(), "u;");
  std::vector<int> by_run;
  for (int k = 0; std::cmp_less(k, program_.operands.size()); ++k) {
    if (access(k) == Access::Dense) {
      out_.line("u64 first", k, " = address", k, " + (base + TO(u64, at)) * U64(", bytes(k), ");");
    } else if (access(k) != Access::Gather) {
      out_.line(index_type_, " offset", k, "[", runs_, "];");
      by_run.push_back(k);
    }
  }
  if (by_run.empty()) return;
  out_.unrolled("u", runs_);
  out_.line(index_type_, " rest = TO(", index_type_, ", base + TO(u64, at + u * ", pass() / runs_,
            "u));");
  for (const int k : by_run) out_.line("offset", k, "[u] = 0;");
  add_offsets(0, by_run, "[u]");
  out_.close();
}

void Mover::place_gathered(int operand) {
  if (program_.walk.tiled || access(operand) != Access::Gather) return;
  out_.line(index_type_, " rest = TO(", index_type_, ", base + TO(u64, at + u * ", pass() / runs_,
            "u + j));");
  out_.line(index_type_, " offset", operand, " = 0;");
  add_offsets(0, {operand}, "");
}

void Mover::load_vectors(int operand) {
  const bool transposed = access(operand) == Access::Transposed;
  const std::string from = transposed ? address(operand, "0u", "u") : address(operand, "u", "0u");
  const std::string in = text("in", operand, "[u][");
  const int width = std::min(words(operand), kVectorWords);
  out_.unrolled("u", runs_);
  if (width == 1) out_.line(in, "0] = load4(", from, ");");
  for (int word = 0; width > 1 && word < words(operand); word += width) {
    out_.line("u32x", width, " words", word, " = load_x", width, "(", from, " + U64(", 4 * word,
              "));");
    for (int w = 0; w < width; ++w)
      out_.line(in, word + w, "] = words", word, ".", kMembers.substr(w, 1), ";");
  }
  out_.close();
}

void Mover::load_elements(int operand) {
  const bool splat = access(operand) == Access::Splat;
  const std::string in = text("in", operand);
  const std::string_view word = word_name(bytes(operand));
  out_.unrolled("u", runs_);
  out_.unrolled("j", splat ? 1 : program_.walk.vector);
  place_gathered(operand);
  out_.line(word, " bits = ", has_element(), " ? load", bytes(operand), "(",
            address(operand, "u", "j"), ") : TO(", word, ", 0);");
  if (!is_packed(operand)) {
    out_.line(loaded(operand), " = bits;");
  } else if (access(operand) == Access::Transposed) {
    pack(in + "[j]", operand, "u", "bits");
  } else {
    pack(in + "[u]", operand, "j", "bits");
  }
  out_.close(2);
}

void Mover::load() {
  program_.walk.tiled ? place_tile() : place_runs();
  std::vector<int> vectors;
  std::string fast = "full";
  for (const int k : loads_) {
    if (is_packed(k)) {
      out_.line("u32 in", k, "[", runs_, "][", words(k), "];");
      fast += " && " + is_aligned(k);
      vectors.push_back(k);
    } else {
      out_.line(word_name(bytes(k)), " in", k, "[", runs_, "]",
                access(k) == Access::Splat ? "" : text("[", program_.walk.vector, "]"), ";");
      load_elements(k);
    }
  }
  if (vectors.empty()) return;
  out_.open("if (", fast, ")");
  for (const int k : vectors) load_vectors(k);
  out_.otherwise();
  for (const int k : vectors) load_elements(k);
  out_.close();
}

void Mover::begin_run() {
  for (const int k : stores_) out_.line("u32 out", k, "[", words(k), "];");
}

void Mover::put(int operand, const std::string& bits) {
  pack(text("out", operand), operand, "j", bits);
}

void Mover::store_run() {
  for (const int k : stores_) {
    const std::string out = text("out", k);
    const bool in_vectors = access(k) == Access::Dense || access(k) == Access::Vector;
    if (in_vectors) {
      out_.open("if (full && ", is_aligned(k), ")");
      const int width = std::min(words(k), kVectorWords);
      for (int word = 0; word < words(k); word += width) {
        std::string values;
        for (int w = 0; w < width; ++w) values += text(", ", out, "[", word + w, "]");
        out_.line(width == 1 ? "store4" : text("store_x", width), "(", address(k, "u", "0u"),
                  " + U64(", 4 * word, ")", values, ");");
      }
      out_.otherwise();
    }
    out_.unrolled("j", program_.walk.vector);
    place_gathered(k);
    out_.line("if (", has_element(), ") store", bytes(k), "(", address(k, "u", "j"), ", ",
              packed(out, k, "j"), ");");
    out_.close(in_vectors ? 2 : 1);
  }
}

}  // namespace lanewise
