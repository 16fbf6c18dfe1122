// The cases of the block formats.
#include "lanewise/blocks.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>

#include "core/text.h"
#include "tools/catalogue/jobs.h"
#include "tools/verify/float_mode.h"
#include "tools/verify/format.h"
#include "tools/verify/oracle_blocks.h"
#include "tools/verify/oracle_groups.h"

namespace lanewise::verify {
namespace {

using oracle::BlockRule;
using oracle::from_float;
using oracle::to_float;
using Random = std::mt19937_64;

struct Case {
  std::string name;
  BlockFormat format;
  BlockRule rule;
  Sides block;
  /// Whether nvfp4 is given its tensor's scale.
  bool is_given = false;
  DType type = DType::Float32;
  bool is_stochastic = false;
  /// A ragged input has an odd width and short last blocks. It is also stored transposed.
  bool is_ragged = false;
};

/// A matrix in the host's memory, read and written by its bits.
class Cells {
 public:
  explicit Cells(const Tensor& tensor) : tensor_(tensor.to(Device())) {}
  Cells(Sides sides, DType type, Shape strides)
      : tensor_(Tensor::zeros({sides.height, sides.width}, type, {}, std::move(strides))) {}

  const Tensor& tensor() const { return tensor_; }
  int64_t place(int64_t row, int64_t column) const {
    return row * tensor_.strides()[0] + column * tensor_.strides()[1];
  }
  Element at(int64_t place) const {
    if (!is_packed()) return {tensor_.dtype(), load(tensor_.data(), tensor_.dtype(), place)};
    return {tensor_.dtype(), load(tensor_.data(), DType::UInt8, place / 2) >> place % 2 * 4 & 15};
  }
  /// Only once for each place.
  void set(int64_t place, Bits bits) const {
    if (!is_packed()) return store(tensor_.data(), tensor_.dtype(), place, bits);
    static_cast<uint8_t*>(tensor_.data())[place / 2] |= (bits & 15) << place % 2 * 4;
  }

 private:
  bool is_packed() const { return tensor_.dtype() == DType::Float4E2M1FN; }

  Tensor tensor_;
};

/// The operands of a failure say where it is: which result, which row and which column.
class Judge {
 public:
  Judge(const std::string& name, const Options& options) : failures_kept_(options.failures_kept) {
    report_.name = name;
    report_.coverage = Coverage::Sampled;
  }

  void compare(int result, int64_t row, int64_t column, float input, Element found, Bits wanted) {
    const InputClass kind = std::isnan(input)                        ? InputClass::NaN
                            : std::isinf(input)                      ? InputClass::OutOfRange
                            : std::fpclassify(input) == FP_SUBNORMAL ? InputClass::Subnormal
                                                                     : InputClass::Ordinary;
    Tally& tally = report_.by_class[static_cast<int>(kind)];
    ++tally.checked;
    const Element expected{found.type, wanted};
    if (canonical_bits(found) == canonical_bits(expected)) return;
    ++tally.mismatches;
    if (report_.failures.size() == failures_kept_) return;
    const auto number = [](int64_t n) { return Element{DType::UInt32, static_cast<Bits>(n)}; };
    report_.failures.push_back(
        {{number(result), number(row), number(column)}, found, expected, {}});
  }

  Report finish() {
    report_.seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    return report_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  Report report_;
  size_t failures_kept_;
  Clock::time_point start_ = Clock::now();
};

/// The bits of blocks' largest magnitudes, in order. Each binade has its ends, and the place where
/// a scale steps, with their neighbours; or, in a full run of short blocks of 16 bits, every
/// number.
std::vector<Bits> peaks_of(const Case& check, bool is_full, Random& random) {
  const Format& format = format_of(check.type);
  const Bits binade = Bits{1} << format.mantissa_bits;
  const Bits step = from_float(check.rule.largest(), check.type) % binade;
  const bool takes_all = check.type != DType::Float32 && check.block.width <= 32;
  const Bits more = !is_full ? 1 : takes_all ? binade : 16;
  std::vector<Bits> peaks;
  for (Bits first = 0; first < format.largest; first += binade) {
    for (const Bits mantissa : {Bits{0}, Bits{1}, step - 1, step, step + 1, binade - 1})
      peaks.push_back(first + mantissa);
    for (Bits k = 0; k < more; ++k)
      peaks.push_back(first + (more == binade ? k : random() % binade));
  }
  for (Bits power = 2; power < binade; power *= 2) peaks.push_back(power);
  std::ranges::sort(peaks);
  return peaks;
}

/// Most elements are ties between two codes under the block's own scale, or next to one.
float element_for(const Case& check, float peak, oracle::TensorScale tensor, Random& random) {
  const BlockRule& rule = check.rule;
  const float step = to_float({rule.scale(), oracle::block_scale(rule, {&peak, 1}, tensor)});
  const Bits below = random() % format_of(rule.code).largest;
  const float tie = (to_float({rule.code, below}) + to_float({rule.code, below + 1})) / 2;
  const Bits top = from_float(peak, check.type);
  Bits bits = from_float(tie * step * tensor.stored, check.type) + random() % 3 - 1;
  if (bits > top || random() % 8 == 0) bits = random() % 8 == 0 ? 0 : random() % (top + 1);
  return to_float({check.type, bits | (random() & format_of(check.type).sign)});
}

/// A block for each peak, and a few that are not finite. Short blocks and the rest repeat them.
Matrix input_for(const Case& check, std::span<const Bits> peaks, std::optional<float> given,
                 Random& random) {
  const Sides block = check.block;
  const int64_t across = check.format.block == kRow ? 1 : 5;
  const int64_t down = (std::ssize(peaks) + across - 1) / across + 3;
  Sides sides{down * block.height, across * block.width};
  if (check.is_ragged) sides = {sides.height + 3, sides.width + (across == 1 ? -3 : 7)};
  const float top = to_float({check.type, peaks.back()});
  const oracle::TensorScale tensor = check.rule.kind == BlockRule::TwoLevels
                                         ? oracle::tensor_scale({&top, 1}, given)
                                         : oracle::TensorScale();
  const std::array specials{NAN, INFINITY, -INFINITY};
  const uint64_t shift = random() >> 32;
  return Matrix(sides, [&](int64_t row, int64_t column) {
    const auto number = static_cast<size_t>(row / block.height * across + column / block.width);
    const float peak = to_float({check.type, peaks[number % peaks.size()]});
    const auto within =
        static_cast<size_t>(row % block.height * block.width + column % block.width);
    if (within != (number + shift) % (block.height * block.width))
      return element_for(check, peak, tensor, random);
    const size_t past = number - peaks.size();
    return past < specials.size() ? specials[past] : random() % 2 == 0 ? peak : -peak;
  });
}

std::vector<float> block_at(const Matrix& x, Sides block, int64_t down, int64_t across) {
  std::vector<float> values;
  for (int64_t i = down * block.height; i < std::min((down + 1) * block.height, x.sides.height);
       ++i) {
    for (int64_t j = across * block.width; j < std::min((across + 1) * block.width, x.sides.width);
         ++j)
      values.push_back(x(i, j));
  }
  return values;
}

Tensor on_device(const Case& check, const Matrix& x, Device device) {
  const Cells cells(x.sides, check.type, check.is_ragged ? Shape{1, x.sides.height} : Shape());
  for (int64_t i = 0; i < x.sides.height; ++i) {
    for (int64_t j = 0; j < x.sides.width; ++j)
      cells.set(cells.place(i, j), from_float(x(i, j), check.type));
  }
  return cells.tensor().to(device);
}

void judge_codes(const Case& check, const Matrix& x, std::optional<float> given, uint64_t seed,
                 const Blocks& found, Judge& judge) {
  const Cells codes(found.codes());
  const Cells scales(found.scales());
  oracle::TensorScale tensor;
  if (check.rule.kind == BlockRule::TwoLevels) {
    tensor = oracle::tensor_scale(x.values, given);
    judge.compare(2, 0, 0, 1, Cells(found.tensor_scale()).at(0),
                  from_float(tensor.stored, DType::Float32));
  }
  const Sides grid = blocks_in(x.sides, check.block);
  std::vector<Bits> wanted;
  for (int64_t i = 0; i < grid.height; ++i) {
    for (int64_t j = 0; j < grid.width; ++j) {
      wanted.push_back(oracle::block_scale(check.rule, block_at(x, check.block, i, j), tensor));
      const int64_t place = check.format.scale_layout == "swizzled"
                                ? oracle::swizzled_place(i, j, grid.width)
                            : check.format.scale_layout == "plain" ? i * grid.width + j
                                                                   : j * grid.height + i;
      judge.compare(1, i, j, 1, scales.at(place), wanted.back());
    }
  }
  for (int64_t i = 0; i < x.sides.height; ++i) {
    for (int64_t j = 0; j < x.sides.width; ++j) {
      const Bits scale = wanted[i / check.block.height * grid.width + j / check.block.width];
      std::optional<uint32_t> noise;
      if (check.is_stochastic) noise = oracle::noise(seed, 0, i * x.sides.width + j);
      judge.compare(0, i, j, x(i, j), codes.at(codes.place(i, j)),
                    oracle::block_code(check.rule, x(i, j), scale, tensor, noise));
    }
  }
}

Report check_quantize(const Case& check, Device device, const Options& options) {
  Judge judge(check.name, options);
  Random random(options.seed);
  const bool is_full = options.fraction == 1;
  std::vector<Bits> peaks;
  {
    const DefaultFloatMode mode;
    peaks = peaks_of(check, is_full, random);
  }
  // One scale of a tensor leaves its blocks 19 binades, so nvfp4 takes a part of the range at a
  // time.
  const bool by_parts = check.rule.kind == BlockRule::TwoLevels;
  const size_t part = by_parts ? std::max<size_t>(peaks.size() / 10, 160) : peaks.size();
  if (check.block.height * check.block.width > 1024) {
    std::erase_if(peaks, [&](Bits) { return random() % peaks.size() >= (is_full ? 100 : 10); });
    peaks.push_back(format_of(check.type).largest);
  }
  const size_t stride = by_parts ? part / 2 : peaks.size();
  for (size_t end = by_parts ? 1 : peaks.size(); end < peaks.size() + stride; end += stride) {
    const size_t last = std::min(end, peaks.size());
    const std::span own = std::span(peaks).first(last).last(std::min(part, last));
    std::optional<float> given;
    std::optional<Matrix> x;
    {
      const DefaultFloatMode mode;
      // Too small for the largest blocks, whose scales then saturate.
      if (check.is_given) given = std::max(to_float({check.type, own.back()}) / 9000, 0x1p-149F);
      x = input_for(check, own, given, random);
    }
    const uint64_t seed = random();
    const Blocks found = quantize_blocks(
        on_device(check, *x, device), check.format,
        {.rounding = check.is_stochastic ? Rounding::Stochastic : Rounding::NearestEven,
         .seed = seed,
         .tensor_scale = given
                             ? Argument(value_of({DType::Float32, std::bit_cast<uint32_t>(*given)}))
                             : Argument()});
    const DefaultFloatMode mode;
    judge_codes(check, *x, given, seed, found, judge);
  }
  return judge.finish();
}

/// Every code under every 8-bit scale, or under float32 scales of every exponent.
Report check_dequantize(const Case& check, Device device, const Options& options) {
  Judge judge(check.name, options);
  Random random(options.seed);
  const BlockRule& rule = check.rule;
  const Sides sides{512, check.format.block == kRow ? check.block.width : 256};
  const Sides grid = blocks_in(sides, check.block);
  const Cells codes(sides, rule.code, {});
  const Cells scales(grid, rule.scale(), {});
  for (int64_t k = 0; k < sides.height * sides.width; ++k) codes.set(k, k % sides.width);
  for (int64_t k = 0; k < grid.height * grid.width; ++k) {
    const Bits top = k / grid.width * check.block.height;
    const Bits mantissa = k % grid.width == 1 ? 0 : random() % (1 << 23);
    scales.set(k, rule.kind == BlockRule::Float32 ? top << 23 | mantissa : top % 256);
  }
  BlockFormat format = check.format;
  format.scale_layout = "plain";
  const bool has_levels = rule.kind == BlockRule::TwoLevels;
  for (const float of_tensor : {1.F, 0.3F, 0x1.8p-140F, 0x1.8p120F, INFINITY}) {
    const Tensor stored = has_levels ? Tensor(&of_tensor, DType::Float32, {}).to(device) : Tensor();
    const Cells found(
        dequantize(Blocks(codes.tensor().to(device), scales.tensor().to(device), format, stored)));
    const DefaultFloatMode mode;
    for (int64_t i = 0; i < sides.height; ++i) {
      for (int64_t j = 0; j < sides.width; ++j) {
        const Element scale =
            scales.at(scales.place(i / check.block.height, j / check.block.width));
        const float wanted =
            oracle::block_value(rule, codes.at(codes.place(i, j)).bits, scale.bits, of_tensor);
        judge.compare(0, i, j, wanted, found.at(found.place(i, j)),
                      from_float(wanted, DType::Float32));
      }
    }
    if (!has_levels) break;
  }
  return judge.finish();
}

std::vector<Case> families() {
  using enum DType;
  std::vector<Case> all;
  for (const auto& [name, code] :
       {std::pair("mxfp8", Float8E4M3FN), {"mxfp8_e5m2", Float8E5M2}, {"mxfp4", Float4E2M1FN}}) {
    all.push_back({text(name, "/floor"), {name}, {BlockRule::Floor, code}, {1, 32}});
    all.push_back({text(name, "/rceil"),
                   {name, {}, "rceil", "swizzled"},
                   {BlockRule::RoundedUp, code},
                   {1, 32}});
  }
  const BlockRule nvfp4{BlockRule::TwoLevels, Float4E2M1FN};
  all.push_back({"nvfp4/own", {"nvfp4"}, nvfp4, {1, 16}});
  all.push_back(
      {"nvfp4/given", {.name = "nvfp4", .scale_layout = "swizzled"}, nvfp4, {1, 16}, true});
  for (const auto& [name, code] :
       {std::pair("fp8", Float8E4M3FN), {"fp8_e5m2", Float8E5M2}, {"int8", Int8}}) {
    const BlockRule rule{BlockRule::Float32, code};
    all.push_back(
        {text(name, "/128"), {.name = name, .scale_layout = "column_major"}, rule, {1, 128}});
    all.push_back({text(name, "/row"), {name, kRow}, rule, {1, 264}});
    all.push_back({text(name, "/128x128"), {name, Group::block(128, 128)}, rule, {128, 128}});
  }
  return all;
}

void add(Catalogue& catalogue, const Case& check,
         Report (*run)(const Case&, Device, const Options&)) {
  if (!catalogue.wants(check.name)) return;
  const auto job = [=, device = catalogue.selection.device](const Options& options) {
    return std::vector{run(check, device, options)};
  };
  catalogue.jobs.push_back({{check.name}, catalogue.is_full() ? 1e9 : 3e7, job});
}

}  // namespace

void add_blocks(Catalogue& catalogue) {
  constexpr int kWays = 12;
  const std::array types{DType::Float32, DType::BFloat16, DType::Float16};
  for (int number = 0; const Case& family : families()) {
    // Each way is a kernel to compile, so a thinned run takes one for each family, in turn.
    const int thinned = number++ * 5 % kWays;
    for (int way = 0; way < kWays; ++way) {
      Case check = family;
      check.type = types[way % 3];
      check.is_stochastic = way / 3 % 2 != 0;
      check.is_ragged = way / 6 != 0;
      check.name = text("blocks/", family.name, "/", check.type, "/",
                        check.is_stochastic ? "stochastic" : "nearest_even",
                        check.is_ragged ? "/ragged" : "/dense");
      if (catalogue.is_full() || way == thinned) add(catalogue, check, check_quantize);
    }
    if (family.format.scale_layout == "swizzled") continue;
    Case check = family;
    check.name = text("blocks/", family.name, "/dequantize");
    if (catalogue.is_full() || !check.format.block) add(catalogue, check, check_dequantize);
  }
}

}  // namespace lanewise::verify
