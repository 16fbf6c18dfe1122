#include "codegen/flat_mover.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace lanewise {

FlatMover::FlatMover(const Program& program, Writer& out)
    : program_(program), out_(out), index_type_(index_type(program.walk)) {
  int vector_bytes = 0;
  for (Id id = 0; id < program.graph.size(); ++id) {
    const Node& node = program.graph[id];
    const auto operand = static_cast<int>(node.imm);
    if (node.op == Op::Store) stores_.push_back(operand);
    if (node.op != Op::Load) continue;
    loads_.push_back(operand);
    vector_bytes += access(operand) == Access::Splat ? 0 : program.walk.vector * bytes(operand);
  }
  // Memory stays busy with 32 bytes in flight for each thread, or twice that if it writes little.
  const bool writes_little = std::ranges::all_of(stores_, [&](int k) { return bytes(k) == 1; });
  const int in_flight = writes_little ? 64 : 32;
  const int wanted =
      vector_bytes == 0 ? 2 : std::max((in_flight + vector_bytes - 1) / vector_bytes, 2);
  vectors_ =
      std::min<int>(std::bit_ceil<unsigned>(wanted), kSumChunk / kWorkgroup / program.walk.vector);
  if (program.walk.in_patches) vectors_ = program.walk.vector;
}

int FlatMover::step() const { return kWorkgroup * vectors_ * program_.walk.vector; }

bool FlatMover::is_packed(int operand) const {
  return access(operand) != Access::Splat && access(operand) != Access::Gather;
}

std::string FlatMover::has_vector() const {
  return program_.walk.in_patches ? "u < rows_left && columns_left > 0u"
                                  : text("at + u * ", step() / vectors_, "u < left");
}

std::string FlatMover::has_element() const {
  return program_.walk.in_patches ? "u < rows_left && j < columns_left"
                                  : text("at + u * ", step() / vectors_, "u + j < left");
}

std::string FlatMover::address(int operand, std::string_view u, std::string_view j) const {
  const auto index = [&](std::string_view value) {
    return text("TO(", index_type_, ", ", value, ")");
  };
  const std::string size = text("U64(", bytes(operand), ")");
  const std::string in_vector = text(" + TO(u64, ", j, ") * ", size);
  if (access(operand) == Access::Dense) {
    return text("first", operand, " + TO(u64, ", u, " * ", step() / vectors_, "u) * ", size,
                in_vector);
  }
  const auto at = [&](const std::string& offset) {
    return text("address", operand, " + TO(u64, TO(i64, ", offset, ")) * ", size);
  };
  if (program_.walk.in_patches) {
    return at(text("offset", operand, " + ", index(j), " * stride", operand, "_0 + ", index(u),
                   " * stride", operand, "_1"));
  }
  if (access(operand) == Access::Gather) return at(text("offset", operand));
  return at(text("offset", operand, "[", u, "]")) + in_vector;
}

std::string FlatMover::loaded(int operand) const {
  const std::string in = text("in", operand);
  switch (access(operand)) {
    case Access::Splat: return in + "[u]";
    case Access::Gather: return in + "[u][j]";
    case Access::Transposed: return packed(operand).get(in + "[j]", "u");
    default: return packed(operand).get(in + "[u]", "j");
  }
}

// A thread takes a 4 by 4 square, and so transposes it in its registers. A warp is 8 squares by 4.
void FlatMover::place_patch() {
  const auto index = [&](std::string_view value) {
    return text("TO(", index_type_, ", ", value, ")");
  };
  out_.line("u32 across = TO(u32, (size0 + ", kPatchSide - 1, ") / ", kPatchSide, ");");
  out_.line("u32 down = TO(u32, (size1 + ", kPatchSide - 1, ") / ", kPatchSide, ");");
  out_.line(index_type_, " x = ", index("chunk % across"), " * ", kPatchSide, " + ",
            index("(THREAD & 7u | THREAD >> 2 & 8u) * 4u"), ";");
  out_.line(index_type_, " y = ", index("chunk / across % down"), " * ", kPatchSide, " + ",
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
  add_offsets(program_, out_, 2, all, "");
}

void FlatMover::place_vectors() {
  out_.line("u32 at = THREAD * ", program_.walk.vector, "u;");
  out_.line("bool full = left == ", step(), "u;");
  std::vector<int> by_vector;
  for (int k = 0; std::cmp_less(k, program_.operands.size()); ++k) {
    if (access(k) == Access::Dense) {
      out_.line("u64 first", k, " = address", k, " + (base + TO(u64, at)) * U64(", bytes(k), ");");
    } else if (access(k) != Access::Gather) {
      out_.line(index_type_, " offset", k, "[", vectors_, "];");
      by_vector.push_back(k);
    }
  }
  if (by_vector.empty()) return;
  out_.unrolled("u", vectors_);
  out_.line(index_type_, " rest = TO(", index_type_, ", base + TO(u64, at + u * ",
            step() / vectors_, "u));");
  for (const int k : by_vector) out_.line("offset", k, "[u] = 0;");
  add_offsets(program_, out_, 0, by_vector, "[u]");
  out_.close();
}

void FlatMover::place_gathered(int operand) {
  if (program_.walk.in_patches || access(operand) != Access::Gather) return;
  out_.line(index_type_, " rest = TO(", index_type_, ", base + TO(u64, at + u * ",
            step() / vectors_, "u + j));");
  out_.line(index_type_, " offset", operand, " = 0;");
  add_offsets(program_, out_, 0, {operand}, "");
}

void FlatMover::load_vectors(int operand) {
  const bool transposed = access(operand) == Access::Transposed;
  const std::string from = transposed ? address(operand, "0u", "u") : address(operand, "u", "0u");
  out_.unrolled("u", vectors_);
  packed(operand).load(out_, text("in", operand, "[u]"), from);
  out_.close();
}

void FlatMover::load_elements(int operand) {
  const bool splat = access(operand) == Access::Splat;
  const std::string in = text("in", operand);
  const std::string_view word = word_name(bytes(operand));
  out_.unrolled("u", vectors_);
  out_.unrolled("j", splat ? 1 : program_.walk.vector);
  place_gathered(operand);
  out_.line(word, " bits = ", has_element(), " ? load", bytes(operand), "(",
            address(operand, "u", "j"), ") : TO(", word, ", 0);");
  if (!is_packed(operand)) {
    out_.line(loaded(operand), " = bits;");
  } else if (access(operand) == Access::Transposed) {
    packed(operand).set(out_, in + "[j]", "u", "bits");
  } else {
    packed(operand).set(out_, in + "[u]", "j", "bits");
  }
  out_.close(2);
}

void FlatMover::load() {
  program_.walk.in_patches ? place_patch() : place_vectors();
  std::vector<int> vectors;
  std::string fast = "full";
  for (const int k : loads_) {
    if (is_packed(k)) {
      out_.line("u32 in", k, "[", vectors_, "][", packed(k).words, "];");
      fast += " && " + packed(k).is_aligned(text("address", k));
      vectors.push_back(k);
    } else {
      out_.line(word_name(bytes(k)), " in", k, "[", vectors_, "]",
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

void FlatMover::begin_vector() {
  for (const int k : stores_) out_.line("u32 ", words(k), "[", packed(k).words, "];");
}

void FlatMover::store_vector() {
  for (const int k : stores_) {
    const std::string out = words(k);
    const bool in_vectors = access(k) == Access::Dense || access(k) == Access::Vector;
    if (in_vectors) {
      out_.open("if (full && ", packed(k).is_aligned(text("address", k)), ")");
      packed(k).store(out_, out, address(k, "u", "0u"));
      out_.otherwise();
    }
    out_.unrolled("j", program_.walk.vector);
    place_gathered(k);
    out_.line("if (", has_element(), ") store", bytes(k), "(", address(k, "u", "j"), ", ",
              packed(k).get(out, "j"), ");");
    out_.close(in_vectors ? 2 : 1);
  }
}

}  // namespace lanewise
