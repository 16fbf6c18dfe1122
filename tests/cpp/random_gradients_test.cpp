// Random kernels with groups: on every device their results, and their first and second gradients,
// have the CPU's bits. The CPU interprets a program, so it shares nothing with the printers, and
// test_group_gradients.py holds its answers to PyTorch's. LANEWISE_TEST_ALL=1 takes more seeds.
#include <bit>
#include <cstdlib>
#include <random>

#include "autodiff/derived.h"
#include "codegen/flaws.h"
#include "core/backend.h"
#include "every_device.h"

namespace {

using lw::Group;
using lw::Value;
/// A tensor or a list, as a kernel takes and gives them.
using Operand = lw::Results::Item;

/// Unlike the standard's distributions, it draws the same numbers with every library.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  size_t below(size_t count) { return engine_() % count; }
  bool one_in(size_t count) { return below(count) == 0; }
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

 private:
  std::mt19937 engine_;
};

template <class Over>
Value random_reduction(Dice& dice, Value terms, Over over) {
  switch (dice.below(4)) {
    case 0: return sum(terms, over) * 0.125;
    case 1: return mean(terms, over);
    case 2: return amax(terms, over);
    default: return amin(terms, over);
  }
}

std::vector<Value> random_body(unsigned seed, Value x, Value y, Value z) {
  Dice dice(seed);
  const std::vector blocks{Group::block(2),          Group::block(16),        Group::block(2048),
                           Group::block(2, 2),       Group::block(4, 1),      Group::block(64, 64),
                           Group::block(2, 1 << 30), Group::block(1 << 30, 1)};
  const std::vector groups{lw::kRow, dice.pick(blocks), dice.pick(blocks)};
  std::vector values{x, y, z, x * y + z};
  Value last = values.back();
  for (size_t steps = 1 + dice.below(2); steps > 0; --steps) {
    const Value other = dice.pick(values);
    const Value terms = dice.pick(
        std::vector{last, -last, last * other, last + cast(lw::index(-1), x.dtype()) * 0x1p-10});
    const Value reduced =
        dice.one_in(5)
            ? random_reduction(dice, terms, dice.pick(std::vector{lw::Over::All, lw::Over::Tensor}))
            : random_reduction(dice, terms, dice.pick(groups));
    last = dice.pick(std::vector{terms - reduced, terms * reduced + other,
                                 where(terms > reduced, x, -terms) * reduced});
    values.push_back(last);
  }
  const Group end = dice.one_in(3) ? Group::axis(-2) : dice.pick(groups);
  const Value reduced = random_reduction(dice, last, end);
  return {last * y, reduced};
}

/// Values within [-1, 1), on the host. Some tensors are transposed, and some are not aligned.
lw::Tensor random_tensor(Dice& dice, const lw::Shape& shape, lw::DType dtype) {
  lw::Shape strides(shape.size());
  int64_t count = 1;
  const bool is_transposed = dice.one_in(5);
  for (size_t k = 0; k < shape.size(); ++k) {
    const size_t axis = is_transposed ? k : shape.size() - 1 - k;
    strides[axis] = count;
    count *= shape[axis];
  }
  std::vector<double> values(count + 1);
  for (double& value : values) value = static_cast<double>(dice.below(1 << 24)) * 0x1p-23 - 1;
  const lw::Tensor memory =
      lw::cast(lw::Tensor(values.data(), lw::DType::Float64, {count + 1}), dtype);
  return memory.as_strided(shape, strides, dice.one_in(5) ? 1 : 0);
}

/// x, which may be a list, and two operands that broadcast against it.
std::vector<Operand> random_operands(Dice& dice, lw::DType dtype) {
  const auto shape = dice.pick(std::vector<lw::Shape>{
      {3, 2}, {5, 6}, {70, 9}, {2, 33, 32}, {3, 256}, {2, 3, 1023}, {3, 4096}, {2, 16385}});
  const bool is_list = dice.one_in(3);
  std::vector<Operand> operands{{{random_tensor(dice, shape, dtype)}, is_list}};
  if (is_list) {
    lw::Shape taller = shape;
    taller.insert(taller.begin(), 2);
    operands[0].tensors.push_back(random_tensor(dice, taller, dtype));
  }
  for (int k = 0; k < 2; ++k) {
    lw::Shape repeated = shape;
    for (int64_t& size : repeated) size = dice.one_in(2) ? 1 : size;
    operands.push_back({{random_tensor(dice, repeated, dtype)}, false});
  }
  return operands;
}

/// Operands without tensors are left out of the call. The results come back to the host.
std::vector<Operand> call(const lw::Kernel& kernel, std::vector<Operand> operands,
                          lw::Device device) {
  std::vector<lw::Argument> arguments;
  for (auto& [tensors, is_list] : operands) {
    for (lw::Tensor& tensor : tensors) tensor = tensor.to(device);
    arguments.emplace_back(tensors.empty() ? lw::Tensors()
                           : is_list       ? lw::Tensors(tensors)
                                           : lw::Tensors(tensors[0]));
  }
  const lw::Results results = kernel(arguments, {});
  std::vector<Operand> found(results.items().begin(), results.items().end());
  for (Operand& result : found) {
    for (lw::Tensor& tensor : result.tensors) tensor = tensor.to(lw::Device());
  }
  return found;
}

/// In the order of memory. A new tensor has no gaps.
std::vector<double> values_of(const lw::Tensor& tensor) {
  const lw::Tensor wide =
      lw::cast(lw::Tensor(tensor.data(), tensor.dtype(), {tensor.size()}), lw::DType::Float64);
  const auto* first = static_cast<const double*>(wide.data());
  return {first, first + wide.size()};
}

class RandomGradients : public OnDevice {
 protected:
  void SetUp() override {
    if (GetParam() == lw::Device()) GTEST_SKIP() << "the CPU is the reference";
  }

  static lw::DType widest() {
    const lw::Flaws* flaws = lw::runtime(GetParam()).flaws();
    return flaws == nullptr || flaws->has_float64 ? lw::DType::Float64 : lw::DType::Float32;
  }

  void expect_the_cpus_bits(lw::Kernel kernel, std::vector<Operand> operands, Dice& dice) {
    for (int order = 0; order <= 2; ++order) {
      const std::vector<Operand> expected = call(kernel, operands, lw::Device());
      const std::vector<Operand> found = call(kernel, operands, GetParam());
      // Each gradient costs launches, and each of those a compilation: x's, and a few others.
      std::vector<bool> wanted;
      for (const Operand& each : operands)
        wanted.push_back(wanted.empty() || (!each.tensors.empty() && dice.one_in(3)));
      if (order == 0) operands.push_back({});  // the layout, which only random_bits needs
      for (size_t k = 0; k < expected.size(); ++k) {
        Operand gradient{{}, expected[k].is_list};
        for (size_t item = 0; const lw::Tensor& tensor : expected[k].tensors) {
          const std::vector<double> right = values_of(tensor);
          const std::vector<double> ours = values_of(found.at(k).tensors.at(item++));
          ASSERT_EQ(ours.size(), right.size());
          for (size_t i = 0; i < right.size(); ++i) {
            ASSERT_EQ(std::bit_cast<uint64_t>(ours[i]), std::bit_cast<uint64_t>(right[i]))
                << "order " << order << ", result " << k << ", element " << i << " is " << ours[i]
                << ", but should be " << right[i];
            has_nonzero_[order] |= right[i] != 0;
          }
          gradient.tensors.push_back(random_tensor(dice, tensor.shape(), tensor.dtype()));
        }
        operands.push_back(gradient);
      }
      kernel = lw::backward_of(kernel, expected.size(), wanted);
    }
  }

  /// By order. Zeros alone would show nothing.
  std::array<bool, 3> has_nonzero_{};
};

ON_EVERY_DEVICE(RandomGradients);

TEST_P(RandomGradients, HaveTheCpusBits) {
  const char* const all = std::getenv("LANEWISE_TEST_ALL");
  // Compiling takes seconds for each seed. These four have a list, and rows of 6 to 16385 elements.
  const auto [first, end] =
      all != nullptr && std::string_view(all) == "1" ? std::pair(0U, 200U) : std::pair(8U, 12U);
  for (unsigned seed = first; seed < end; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const lw::Kernel kernel = lw::kernel("random", {"x", "y", "z"}, [seed](auto x, auto y, auto z) {
      const std::vector<Value> results = random_body(seed, x, y, z);
      return std::tuple(results[0], results[1]);
    });
    Dice dice(~seed);
    const lw::DType dtype = seed % 2 == 0 ? widest() : lw::DType::Float32;
    const std::vector<Operand> operands = random_operands(dice, dtype);
    EXPECT_NO_THROW(expect_the_cpus_bits(kernel, operands, dice));
  }
  EXPECT_EQ(has_nonzero_, (std::array{true, true, true}));
}

// Intel's optimizer made an illegal instruction of this one's backward, for AVX-512.
TEST_P(RandomGradients, TheLargestOfTheRowsLargest) {
  const lw::Kernel kernel = lw::kernel("largest", {"x", "y"}, [](auto x, auto) {
    const Value each = tanh(amax(x + cast(lw::index(0), x.dtype()) * 0x1p-10, lw::kRow));
    return amax(each, Group::axis(0));
  });
  Dice dice(0);
  const Operand x{{random_tensor(dice, {2, 5, 1023}, widest())}, false};
  const Operand y{{random_tensor(dice, {1023}, widest())}, false};
  expect_the_cpus_bits(kernel, {x, y}, dice);
  EXPECT_EQ(has_nonzero_, (std::array{true, true, true}));
}

}  // namespace
