#include "codegen/exchange.h"

#include <algorithm>

#include "codegen/expression.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

/// The most values that one thread reads from shared memory for one place.
constexpr int kFan = 16;
constexpr int kFewestToDeal = 8;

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
        own_(part("i")),
        shared_(text("shared_", type_name(word_), "_", number)),
        shuffled_(std::min(parts.threads, subgroup)),
        side_(side) {}

  bool needs_memory() const { return shuffled_ < parts_.threads; }
  bool has_two_levels() const { return parts_.threads / shuffled_ > kFan; }

  // While a thread has an even number of parts, it keeps every other one and gives the rest to its
  // partner, which halves the work of all later steps. Among few threads that does not pay.
  void shuffle() {
    const bool deals = shuffled_ >= kFewestToDeal || needs_memory();
    for (int distance = 1; distance < shuffled_; distance *= 2) {
      const bool halves = deals && held() % 2 == 0;
      if (halves) dealt_ *= 2;
      out_.unrolled("i", held());
      std::string given = own_;
      if (halves) {
        const std::string even = part("2u * i");
        const std::string odd = part("2u * i + 1u");
        out_.line("bool is_odd = (THREAD & ", distance, "u) != 0u;");
        out_.line(Statements::declare(type_), "given = is_odd ? ", even, " : ", odd, ";");
        out_.line(own_, " = is_odd ? ", odd, " : ", even, ";");
        given = "given";
      }
      out_.line(Statements::declare(type_), "other = ", shuffled(given, text(distance, "u")), ";");
      out_.line(own_, " = ", code_.combine(node_, own_, "other"), ";");
      out_.close();
    }
  }

  /// Takes back the parts that were dealt out, from the last, so that none is overwritten early.
  void collect() {
    if (dealt_ == 1) return;
    out_.unrolled("back", parts_.count);
    out_.line("u32 i = ", parts_.count - 1, "u - back;");
    out_.line(own_, " = ",
              shuffled(part(text("i / ", dealt_, "u")), text("(THREAD ^ i) % ", dealt_, "u")), ";");
    out_.close();
  }

  // With two levels a gap follows each 16 values, which avoids bank conflicts and takes their
  // result.
  void write() {
    const int entries = parts_.count * kWorkgroup / shuffled_;
    code_.share(type_name(word_), shared_,
                side_ + (has_two_levels() ? with_gaps(entries) : entries));
    out_.unrolled("i", held());
    out_.line("u32 entry = ", place(), " * ", kWorkgroup / shuffled_, "u + THREAD / ", shuffled_,
              "u;");
    out_.line("if (THREAD % ", shuffled_, "u < ", dealt_, "u) ",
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
    const std::string entry = text("(", place(), " * ", kWorkgroup / folded, "u + THREAD / ",
                                   parts_.threads, "u * ", count, "u + e)");
    out_.unrolled("i", held());
    read_and_fold(count,
                  has_two_levels() ? text(entry, " * ", kFan + 1, "u + ", kFan, "u") : entry);
    out_.line(own_, " = all_of[0];");
    out_.close();
  }

 private:
  int held() const { return parts_.count / dealt_; }
  std::string part(std::string_view index) const {
    return text("parts", parts_.reduction, "[", index, "]");
  }
  /// Which of the original parts a thread holds as its `i`.
  std::string place() const { return text("(i * ", dealt_, "u + THREAD % ", dealt_, "u)"); }

  std::string shuffled(const std::string& value, std::string_view distance) const {
    const std::string bits = reinterpret(value, type_, word_);
    const auto half = [&](std::string_view word) {
      return text("SHUFFLE(", word, ", ", distance, ")");
    };
    if (word_ == DType::UInt32) return reinterpret(half(bits), word_, type_);
    return reinterpret(text("(TO(u64, ", half(text("TO(u32, ", bits, " >> 32)")),
                            ") << 32 | TO(u64, ", half(text("TO(u32, ", bits, ")")), "))"),
                       word_, type_);
  }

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
  /// The threads among which the parts have been dealt out.
  int dealt_ = 1;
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
    for (Exchange& each : waiting) each.collect();
    waiting.clear();
  };
  for (const Parts& parts : all) {
    Exchange next(parts, graph[parts.reduction], dialect.subgroup, waiting.size(), side, code, out);
    next.shuffle();
    next.needs_memory() ? waiting.push_back(next) : next.collect();
    if (waiting.size() == at_once) meet();
  }
  meet();
}

}  // namespace lanewise
