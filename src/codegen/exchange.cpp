#include "codegen/exchange.h"

#include <algorithm>

#include "codegen/expression.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

/// The most values that one thread reads from shared memory for one place.
constexpr int kFan = 16;

constexpr int with_gaps(int entries) { return entries + entries / kFan; }

class Exchange {
 public:
  /// Exchanges that share a barrier have different `number`s, and so arrays of their own.
  /// Each array has two sides of `side` entries, unless that is zero.
  Exchange(const Parts& parts, const Node& node, int subgroup, size_t number, int side,
           Statements& code, Writer& out)
      : parts_(parts),
        node_(node),
        type_(Statements::term_type(node)),
        word_(word_type(node.type)),
        code_(code),
        out_(out),
        own_(text("parts", parts.reduction, "[i]")),
        shared_(text("shared_", type_name(word_), "_", number)),
        shuffled_(std::min(parts.threads, subgroup)),
        side_(side) {}

  bool needs_memory() const { return shuffled_ < parts_.threads; }
  bool has_two_levels() const { return parts_.threads / shuffled_ > kFan; }

  void shuffle() {
    for (int distance = 1; distance < shuffled_; distance *= 2) {
      const std::string bits = reinterpret(own_, type_, word_);
      const auto half = [&](std::string_view word) {
        return text("SHUFFLE(", word, ", ", distance, "u)");
      };
      const std::string other =
          word_ == DType::UInt32
              ? half(bits)
              : text("(TO(u64, ", half(text("TO(u32, ", bits, " >> 32)")), ") << 32 | TO(u64, ",
                     half(text("TO(u32, ", bits, ")")), "))");
      out_.unrolled("i", parts_.count);
      out_.line(Statements::declare(type_), "other = ", reinterpret(other, word_, type_), ";");
      out_.line(own_, " = ", code_.combine(node_, own_, "other"), ";");
      out_.close();
    }
  }

  // With two levels a gap follows each 16 values, which avoids bank conflicts and takes their
  // result.
  void write() {
    const int entries = parts_.count * kWorkgroup / shuffled_;
    code_.share(type_name(word_), shared_,
                side_ + (has_two_levels() ? with_gaps(entries) : entries));
    out_.unrolled("i", parts_.count);
    out_.line("u32 entry = i * ", kWorkgroup / shuffled_, "u + THREAD / ", shuffled_, "u;");
    out_.line("if (THREAD % ", shuffled_, "u == 0u) ",
              at(has_two_levels() ? text("entry + entry / ", kFan, "u") : "entry"), " = ",
              reinterpret(own_, type_, word_), ";");
    out_.close();
  }

  void fold_first_level() {
    out_.open("if (THREAD < ", parts_.count * kWorkgroup / shuffled_ / kFan, "u)");
    read_and_fold(kFan, text("THREAD * ", kFan + 1, "u + e"));
    out_.line(at(text("THREAD * ", kFan + 1, "u + ", kFan, "u")), " = ",
              reinterpret("all_of[0]", type_, word_), ";");
    out_.close();
  }

  void read() {
    const int folded = shuffled_ * (has_two_levels() ? kFan : 1);
    const int count = parts_.threads / folded;
    const std::string entry = text("(i * ", kWorkgroup / folded, "u + THREAD / ", parts_.threads,
                                   "u * ", count, "u + e)");
    out_.unrolled("i", parts_.count);
    read_and_fold(count,
                  has_two_levels() ? text(entry, " * ", kFan + 1, "u + ", kFan, "u") : entry);
    out_.line(own_, " = all_of[0];");
    out_.close();
  }

 private:
  std::string at(std::string_view entry) const {
    return text(shared_, "[", side_ == 0 ? "" : text("side * ", side_, "u + "), entry, "]");
  }

  void read_and_fold(int count, std::string_view entry) {
    out_.line(Statements::declare(type_), "all_of[", count, "];");
    out_.unrolled("e", count);
    out_.line("all_of[e] = ", reinterpret(at(entry), word_, type_), ";");
    out_.close();
    code_.fold(node_, "all_of", count);
  }

  Parts parts_;
  const Node& node_;
  DType type_;
  DType word_;
  Statements& code_;
  Writer& out_;
  std::string own_;
  std::string shared_;
  /// The threads that shuffles cover.
  int shuffled_;
  int side_;
};

}  // namespace

void begin_exchanges(const Dialect& dialect, Writer& out) {
  if (dialect.subgroup > 1) out.line("u32 side = 0u;");
}

void exchange(std::span<const Parts> all, int most_parts, const Graph& graph,
              const Dialect& dialect, Statements& code, Writer& out) {
  // After shuffles little is left, so many reductions can meet at one barrier. Without them each
  // needs up to 17 KB, and they take turns.
  const size_t at_once = std::max(dialect.subgroup / 2, 1);
  // There is then room for two sides too. They take turns, so the barrier that follows one's writes
  // also waits for the other's readers. A side stays aligned for vector loads.
  const int side =
      dialect.subgroup > 1 ? (with_gaps(most_parts * kWorkgroup / dialect.subgroup) + 3) & ~3 : 0;
  std::vector<Exchange> waiting;
  const auto meet = [&] {
    if (waiting.empty()) return;
    out.line(side != 0 ? "side ^= 1u;" : "BARRIER();");  // the arrays' last readers have left
    for (Exchange& each : waiting) each.write();
    out.line("BARRIER();");
    if (std::ranges::any_of(waiting, &Exchange::has_two_levels)) {
      for (Exchange& each : waiting) {
        if (each.has_two_levels()) each.fold_first_level();
      }
      out.line("BARRIER();");
    }
    for (Exchange& each : waiting) each.read();
    waiting.clear();
  };
  for (const Parts& parts : all) {
    Exchange next(parts, graph[parts.reduction], dialect.subgroup, waiting.size(), side, code, out);
    next.shuffle();
    if (next.needs_memory()) waiting.push_back(next);
    if (waiting.size() == at_once) meet();
  }
  meet();
}

}  // namespace lanewise
