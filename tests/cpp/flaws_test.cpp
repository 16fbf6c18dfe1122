// The probe and the corrections, on a simulated device with any mix of flaws.
#include "codegen/flaws.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "codegen/dialect.h"
#include "core/backend.h"
#include "ir/lower.h"
#include "ir/machine_type.h"
#include "ir/program.h"
#include "math/function_list.h"
#include "plan/planner.h"

namespace lanewise {
namespace {

uint64_t flushed(DType type, uint64_t bits) {
  const FloatFormat format = float_format(type);
  const bool is_tiny =
      is_float(type) && (bits & format.magnitude_mask()) < format.min_normal_code();
  return is_tiny ? bits & format.sign_bit() : bits;
}

bool same(DType type, uint64_t a, uint64_t b) {
  const FloatFormat format = float_format(type);
  const auto is_nan = [&](uint64_t x) {
    return is_float(type) && (x & format.magnitude_mask()) > format.overflow_code();
  };
  return a == b || (is_nan(a) && is_nan(b));
}

/// A choice between the two sides of its own comparison, which NVIDIA's driver makes a min or a
/// max.
bool is_extremum(const Graph& graph, const Node& node) {
  if (node.op != Op::Select) return false;
  const Node& test = graph[node.in[0]];
  return (test.op == Op::Lt || test.op == Op::Le) &&
         std::minmax(test.in[0], test.in[1]) == std::minmax(node.in[1], node.in[2]);
}

/// Runs programs without elements.
class Simulated : public Runtime {
 public:
  explicit Simulated(Flaws flaws) : flaws_(flaws) {}

  /// Gives the value that the last Write wrote. Without an address it writes nothing.
  uint64_t run(const Graph& graph, const uint64_t* columns) {
    values_.resize(graph.size() + 1);
    uint64_t* const values = values_.data() + 1;
    uint64_t written = 0;
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const auto [a, b, c] = node.in;
      if (node.op == Op::Write) {
        written = values[b];
        if (values[a] != 0) *reinterpret_cast<uint64_t*>(values[a]) = written;
      } else if (is_leaf(node.op)) {
        values[id] = node.op == Op::Constant ? node.imm : columns[node.imm];
      } else {
        values[id] = step(node, graph[a].type, values[a], values[b], values[c]);
        if (is_extremum(graph, node) && flaws_.of(node.type).flushes(Op::Lt)) {
          values[id] = flushed(node.type, values[id]);
        }
      }
    }
    return written;
  }

  std::string description() const override { return "simulated"; }
  std::shared_ptr<void> allocate(size_t bytes) override { return {std::malloc(bytes), std::free}; }
  void upload(void*, const void*, size_t, Stream) override { FAIL(); }
  void download(void* host, const void* from, size_t bytes, Stream) override {
    std::memcpy(host, from, bytes);
  }
  void synchronize(Stream) override {}
  size_t scratch_bytes() override { return 0; }
  std::shared_ptr<const Executable> compile(const Program& program) override {
    program_ = program;
    return std::make_shared<Executable>();
  }
  void submit(Stream, const Work& work) override {
    const Launch& launch = work.launches[0];
    for (size_t row = 0; row < launch.items; ++row) {
      run(program_.graph,
          &launch.table[launch.items + row * program_.item_words() + Program::field_word(0)]);
    }
  }

 private:
  uint64_t step(const Node& node, DType from, uint64_t a, uint64_t b, uint64_t c) const {
    const bool compares = node.op >= Op::Eq && node.op <= Op::Le;
    const Op op = compares ? Op::Lt : node.op == Op::Sub ? Op::Add : node.op;
    const FloatFlaws flaws = flaws_.of(from);
    if (op == Op::Fma && flaws.is_inexact(op)) {
      return step({Op::Add, from}, from, step({Op::Mul, from}, from, a, b, 0), c, 0);
    }
    const auto seen = [&](DType type, uint64_t x) {
      return flaws.flushes(op) ? flushed(type, x) : x;
    };
    uint64_t result = evaluate(node, from, seen(from, a), seen(from, b), seen(from, c));
    if (flaws.is_inexact(op)) {
      const FloatFormat format = float_format(from);
      const uint64_t code = result & format.magnitude_mask();
      if (code > 4 && code < format.largest_code() - 4) result += (a ^ b >> 3) % 9 - 4;
    }
    return seen(node.type, result);
  }

  Flaws flaws_;
  Program program_;
  std::vector<uint64_t> values_;
};

Flaws flaws_of(const std::vector<Op>& inexact, const std::vector<Op>& flushing) {
  FloatFlaws flaws;
  for (const Op op : inexact) flaws.set_inexact(op);
  for (const Op op : flushing) flaws.set_flushing(op);
  return {flaws, flaws};
}

const std::vector<Op> kEverything{Op::Add, Op::Mul, Op::Fma, Op::Div, Op::Sqrt, Op::Lt};
const std::vector<Flaws> kDevices{flaws_of({Op::Fma}, {}), flaws_of({}, kEverything),
                                  flaws_of({Op::Sqrt}, {Op::Fma}),
                                  flaws_of({Op::Div, Op::Sqrt}, kEverything),
                                  flaws_of({Op::Fma, Op::Div, Op::Sqrt}, kEverything)};

/// Few digits make ties, and the exponents make every kind of underflow and overflow.
uint64_t hard_operand(DType type, std::mt19937_64& random) {
  const FloatFormat format = float_format(type);
  const int digits = format.mantissa_bits, top = 2 * format.bias + 1;
  const std::array centers{0, 0, digits, format.bias / 2, format.bias, format.bias, top};
  const int spread = random() % 2 == 0 ? 2 : digits + 4;
  const int field = centers[random() % centers.size()] + int(random() % (2 * spread)) - spread;
  uint64_t fraction = random() << random() % digits;
  if (random() % 3 == 0) fraction = (uint64_t{1} << random() % 64) + random() % 3 - 1;
  return (random() & format.sign_bit()) | uint64_t(std::clamp(field, 0, top)) << digits |
         (fraction & (format.min_normal_code() - 1));
}

void expect_the_hosts_bits(const Flaws& flaws, DType type, Node node, int operands, int trials) {
  Graph graph;
  for (int k = 0; k < operands; ++k) {
    const Id word =
        graph.add(Op::Convert, word_type(type), graph.leaf(Op::Field, DType::UInt64, k));
    node.in[k] = graph.add(Op::Bitcast, type, word);
  }
  graph.add(Op::Write, node.type, graph.constant(DType::UInt64, 0), graph.add(node),
            graph.constant(DType::Bool, 1));
  const Claims none = [](const Graph&, const Node&) { return false; };
  const Graph plain = lower(graph, none);
  const Graph corrected = lower(correct(graph, flaws), none);

  Simulated host({});
  Simulated device(flaws);
  std::mt19937_64 random(1);
  for (int trial = 0; trial < trials; ++trial) {
    std::array<uint64_t, 3> x{};
    for (uint64_t& operand : x) operand = hard_operand(type, random);
    if (trial % 3 == 0) {  // so that an fma cancels, or nearly
      x[2] = evaluate({Op::Mul, type}, type, x[0], x[1], 0) ^ float_format(type).sign_bit() ^
             random() % 4;
    }
    ASSERT_TRUE(same(node.type, device.run(corrected, x.data()), host.run(plain, x.data())))
        << describe(graph, graph.size() - 3) << " of " << std::hex << x[0] << " " << x[1] << " "
        << x[2] << ", " << describe(flaws);
  }
}

TEST(Flaws, TheProbeFindsEachAndNoOther) {
  for (const Flaws& flaws : kDevices) {
    Simulated device(flaws);
    EXPECT_EQ(describe(probe(device, true)), describe(flaws));
  }
  Simulated sound({});
  EXPECT_EQ(describe(probe(sound, true)), "arithmetic needs no correction");
  Simulated narrow(flaws_of({Op::Fma, Op::Mul}, {Op::Lt}));
  EXPECT_EQ(describe(probe(narrow, false)),
            "NOT corrected in float32: inexact multiply; "
            "corrected in float32: unfused fma, subnormals flushed by compare");
}

TEST(Flaws, AFlushingConversionIsNotUsed) {
  Simulated device(flaws_of({}, {Op::Convert}));
  const Flaws found = probe(device, true);
  EXPECT_FALSE(is_plain({DType::Float32, DType::Float64, Rounding::NearestEven, false}, found));
  EXPECT_FALSE(is_plain({DType::Float64, DType::Float32, Rounding::NearestEven, false}, found));
  EXPECT_TRUE(is_plain({DType::Int32, DType::Float64, Rounding::NearestEven, false}, found));
}

TEST(Flaws, CorrectedPrimitivesGiveTheHostsBits) {
  constexpr int kTrials = 10000;
  for (const Flaws& flaws : kDevices) {
    for (const DType type : {DType::Float32, DType::Float64}) {
      for (const Op op : {Op::Add, Op::Sub, Op::Mul, Op::Div}) {
        expect_the_hosts_bits(flaws, type, {op, type}, 2, kTrials);
      }
      for (const Op op : {Op::Eq, Op::Ne, Op::Lt, Op::Le}) {
        expect_the_hosts_bits(flaws, type, {op, DType::Bool}, 2, kTrials);
      }
      expect_the_hosts_bits(flaws, type, {Op::Sqrt, type}, 1, kTrials);
      expect_the_hosts_bits(flaws, type, {Op::Fma, type}, 3, 5 * kTrials);
    }
  }
}

TEST(Flaws, CorrectedComparisonsWithAConstantGiveTheHostsAnswer) {
  const Flaws flaws = flaws_of({}, {Op::Lt});
  Simulated host({});
  Simulated device(flaws);
  std::vector<uint64_t> edges;
  for (const uint32_t magnitude :
       {0, 1, 0x3FFFFFFF, 0x40000000, 0x40000001, 0x7F7FFFFF, 0x7F800000, 0x7F800001}) {
    edges.insert(edges.end(), {magnitude, magnitude | 0x80000000});
  }
  for (const Op op : {Op::Eq, Op::Ne, Op::Lt, Op::Le}) {
    for (size_t k = 0; k < 2 * edges.size(); ++k) {
      Graph graph;
      std::array sides{graph.leaf(Op::Field, DType::Float32, 0),
                       graph.constant(DType::Float32, edges[k / 2])};
      graph.add(Op::Write, DType::Bool, graph.constant(DType::UInt64, 0),
                graph.add(op, DType::Bool, sides[k % 2], sides[1 - k % 2]),
                graph.constant(DType::Bool, 1));
      const Graph corrected = correct(graph, flaws);
      for (const uint64_t x : edges) {
        EXPECT_EQ(device.run(corrected, &x), host.run(graph, &x)) << k << " " << std::hex << x;
      }
    }
  }
}

/// As Backend::emit, for a device whose addition flushes if that is the target.
std::string source_for(const Program& program, std::string_view target) {
  const Dialect dialect{.prelude = "",
                        .entry = [](std::string_view, int) { return "run() {\n"; },
                        .native = [](const Graph&, const Node&) { return Helper{}; },
                        .flaws = target == "flushing" ? flaws_of({}, {Op::Add}) : Flaws()};
  return print(program, dialect).text;
}

// Groups.SumsKeepSubnormalTerms runs such sums.
TEST(Flaws, PrintedSumsCallTheCorrectedAdditionWhereAdditionFlushes) {
  const Backend printer{"printer", 0, nullptr, nullptr, source_for};
  const std::array kernels{
      kernel("total", {"x"}, [](Value x) { return sum(x); }),
      kernel("rows", {"x"}, [](Value x) { return sum(x, kRow); }),
      kernel("columns", {"x"}, [](Value x) { return sum(x, Group::axis(0)); })};
  for (const auto& [type, call] :
       {std::pair(DType::Float32, "= add_f32("), std::pair(DType::Float64, "= add_f64(")}) {
    const Tensor x = Tensor::zeros({100, 300}, type);
    const std::array arguments{Argument(x)};
    for (const Kernel& each : kernels) {
      Plan plan;
      plan.bind(each, {.arguments = arguments,
                       .allocate = [result = Tensor::zeros({300}, type)](
                                       size_t, size_t, const View&) { return result.data(); }});
      for (const std::string_view target : {"flushing", "sound"}) {
        const std::vector<std::string> sources = plan.state().emit(printer, target);
        ASSERT_FALSE(sources.empty());
        for (const std::string& source : sources) {
          EXPECT_EQ(source.find(call) != std::string::npos, target == "flushing") << source;
        }
      }
    }
  }
}

TEST(Flaws, CorrectedFunctionsGiveTheHostsBits) {
#define LANEWISE_ENTRY(name, operands) {Function::name, operands},
  const std::vector<std::pair<Function, int>> functions{LANEWISE_FUNCTIONS(LANEWISE_ENTRY)};
#undef LANEWISE_ENTRY
  for (const Flaws& flaws : kDevices) {
    for (const auto& [function, operands] : functions) {
      for (const DType type : {DType::Float32, DType::Float64}) {
        if (type == DType::Float64 && function >= Function::tanh_brief) continue;
        const Node call{Op::Call, type, {kNone, kNone, kNone}, static_cast<uint64_t>(function)};
        expect_the_hosts_bits(flaws, type, call, operands, 1000);
      }
    }
  }
}

}  // namespace
}  // namespace lanewise
