#include "tools/catalogue/group_check.h"

#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>

#include "tools/verify/float_mode.h"
#include "tools/verify/format.h"

namespace lanewise::verify {
namespace {

/// One NaN hides the rest of its group, and one large term the small ones, so each has its own run.
enum class Terms : uint8_t {
  Ordinary,   // of many sizes, so that another order of a sum gives other bits
  Negative,   // a lane past the end would be the largest, if it took part as a zero
  Subnormal,  // and the smallest normal numbers
  Zeros,      // nearly all negative
  Special,    // ordinary, but for a few NaNs, infinities and numbers that overflow a sum
};
constexpr std::array kAllTerms{Terms::Ordinary, Terms::Negative, Terms::Subnormal, Terms::Zeros,
                               Terms::Special};

Element narrowed(float value, DType type) {
  return {type, oracle::cast({DType::Float32, type}, std::bit_cast<uint32_t>(value))};
}

float widened(Bits bits, DType type) {
  return std::bit_cast<float>(static_cast<uint32_t>(oracle::cast({type, DType::Float32}, bits)));
}

Matrix random_matrix(Sides sides, DType type, Terms terms, std::mt19937_64& random) {
  const Format& format = format_of(type);
  const Bits binade = Bits{1} << format.mantissa_bits;
  const Bits one = narrowed(1, type).bits;
  const std::array specials{format.nan(), format.largest + 1, format.largest, format.largest};
  return Matrix(sides, [&](int64_t /*row*/, int64_t /*column*/) {
    const Bits sign = random() & format.sign;
    const Bits ordinary = one - 4 * binade + random() % (8 * binade);
    // About one in each row, which leaves some rows without.
    const bool is_odd_one = random() % sides.width == 0;
    Bits bits = sign | ordinary;
    if (terms == Terms::Negative) bits = format.sign | ordinary;
    if (terms == Terms::Subnormal) bits = sign | random() % (2 * binade);
    if (terms == Terms::Zeros) bits = is_odd_one ? 0 : format.sign;
    if (terms == Terms::Special && is_odd_one) bits = sign | specials[random() % specials.size()];
    return widened(bits, type);
  });
}

Tensor on_device(const Matrix& x, DType type, Storage storage, Device device) {
  const auto [height, width] = x.sides;
  const int64_t step = storage == Storage::Strided ? 2 : 1;
  const int64_t offset = storage == Storage::Unaligned ? 1 : 0;
  const Shape strides =
      storage == Storage::Transposed ? Shape{1, height} : Shape{width * step, step};
  const Tensor memory = Tensor::empty({offset + height * width * step}, type);
  // What lies between the elements is NaN, so that reading it shows.
  std::memset(memory.data(), 0xFF, memory.size() * size_of(type));
  for (int64_t row = 0; row < height; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      store(memory.data(), type, offset + row * strides[0] + column * strides[1],
            narrowed(x(row, column), type).bits);
    }
  }
  return memory.to(device).as_strided({height, width}, strides, offset);
}

InputClass classify(float exact, Terms terms) {
  if (std::isnan(exact)) return InputClass::NaN;
  if (std::isinf(exact)) return InputClass::OutOfRange;
  return terms == Terms::Subnormal ? InputClass::Subnormal : InputClass::Ordinary;
}

void judge(size_t which, const Tensor& result, const Matrix& exact, Terms terms,
           size_t failures_kept, Report& report) {
  const auto number = [](auto index) { return Element{DType::UInt32, static_cast<Bits>(index)}; };
  const DType type = result.dtype();
  const Shape& strides = result.strides();
  for (int64_t row = 0; row < exact.sides.height; ++row) {
    for (int64_t column = 0; column < exact.sides.width; ++column) {
      const Element found{type, load(result.data(), type, row * strides[0] + column * strides[1])};
      const Element expected = narrowed(exact(row, column), type);
      Tally& tally = report.by_class[static_cast<int>(classify(exact(row, column), terms))];
      ++tally.checked;
      if (canonical_bits(found) == canonical_bits(expected)) continue;
      ++tally.mismatches;
      if (report.failures.size() == failures_kept) continue;
      report.failures.push_back(
          {{number(which), number(row), number(column)}, found, expected, {}});
    }
  }
}

}  // namespace

Report run_on(Device device, const GroupCheck& check, const Options& options) {
  const auto start = std::chrono::steady_clock::now();
  Report report;
  report.name = check.name;
  report.coverage = Coverage::Sampled;
  std::mt19937_64 random(options.seed);
  for (uint64_t done = 0; const Terms terms : kAllTerms) {
    std::vector<Matrix> inputs;
    std::vector<Tensor> tensors;
    for (const Sides sides : check.inputs) {
      // A product of two subnormals would be zero, so only the first input is of the kind.
      const Terms kind = inputs.empty() ? terms : Terms::Ordinary;
      inputs.push_back(random_matrix(sides, check.type, kind, random));
      tensors.push_back(on_device(inputs.back(), check.type, check.storage, device));
    }
    const Results results = check.run(tensors);

    const DefaultFloatMode mode;
    for (size_t k = 0; const Matrix& exact : check.reference(inputs)) {
      const Tensor result = Tensor(results[k]).to(Device());
      if (result.dtype() != check.type ||
          result.shape() != Shape{exact.sides.height, exact.sides.width}) {
        throw std::logic_error("verify: " + check.name + " gave the wrong shape or dtype");
      }
      judge(k++, result, exact, terms, options.failures_kept, report);
    }
    if (options.progress) options.progress(++done, kAllTerms.size());
  }
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

}  // namespace lanewise::verify
