// lw::backward on every device, against gradients that are worked by hand.
#include <cmath>
#include <random>

#include "every_device.h"
#include "lanewise/verify.h"

namespace {

class Backward : public OnDevice {};

ON_EVERY_DEVICE(Backward);

const lw::Kernel& rms_norm() {
  static const lw::Kernel kernel =
      lw::kernel("rms_norm", {"x", "weight"}, {"eps"}, [](auto x, auto weight, auto eps) {
        return x * rsqrt(mean(x * x, lw::kRow) + eps) * weight;
      });
  return kernel;
}

Floats random_floats(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

TEST_P(Backward, RmsNormAndItsWeight) {
  constexpr int64_t kRows = 70;
  constexpr int64_t kWidth = 203;
  constexpr double kEps = 1e-3;
  const Floats x = random_floats(kRows * kWidth, 1);
  const Floats dy = random_floats(kRows * kWidth, 2);
  const Floats weight = random_floats(kWidth, 3);
  const auto gradients_on = [&](lw::Device device) {
    const lw::Results found =
        lw::backward(rms_norm(), {put(x, {kRows, kWidth}).to(device), put(weight).to(device), kEps},
                     {put(dy, {kRows, kWidth}).to(device)}, {"weight", "x"});
    EXPECT_EQ(lw::Tensor(found[0]).shape(), lw::Shape{kWidth});
    return std::pair(read(found[0]), read(found[1]));
  };
  const auto found = gradients_on(GetParam());
  EXPECT_EQ(found, gradients_on(lw::Device()));

  std::vector<double> dweight(kWidth);
  for (int64_t first = 0; first < kRows * kWidth; first += kWidth) {
    double squares = 0;
    double along = 0;
    for (int64_t j = 0; j < kWidth; ++j) {
      squares += double{x[first + j]} * x[first + j];
      along += double{dy[first + j]} * weight[j] * x[first + j];
    }
    const double scale = 1 / std::sqrt(squares / kWidth + kEps);
    for (int64_t j = 0, i = first; j < kWidth; ++j, ++i) {
      const double dx = scale * (double{dy[i]} * weight[j] - x[i] * scale * scale * along / kWidth);
      ASSERT_NEAR(found.second[i], dx, 1e-6) << i;
      dweight[j] += scale * dy[i] * x[i];
    }
  }
  for (int64_t j = 0; j < kWidth; ++j) ASSERT_NEAR(found.first[j], dweight[j], 1e-5) << j;
}

TEST_P(Backward, AListWithASharedBiasAndAnUnusedItem) {
  const lw::Kernel shifted =
      lw::kernel("shifted", {"x", "bias"}, [](auto x, auto bias) { return (x + bias) * x; });
  // A zero in place of the unused item's gradient would make a NaN of its infinity.
  const List x{put({1, 2, 3, 4}, {2, 2}), put({INFINITY, 1}), put({5, 6})};
  const List dy{put({1, 10, 100, 1000}, {2, 2}), lw::Tensor(), put({-1, 2})};
  const lw::Results found = lw::backward(shifted, {x, put({0.5, -1})}, {dy}, {"x", "bias"});
  const List dx = found[0];
  ASSERT_EQ(dx.size(), 3U);
  EXPECT_EQ(read(dx[0]), (Floats{2.5, 30, 650, 7000}));
  EXPECT_FALSE(dx[1].view().present());
  EXPECT_EQ(read(dx[2]), (Floats{-10.5, 22}));
  EXPECT_EQ(read(found[1]), (Floats{296, 4032}));
}

TEST_P(Backward, AResultForEachTensor) {
  const lw::Kernel energy = lw::kernel(
      "energy", {"x"}, [](auto x) { return std::tuple(sum(x * x, lw::Over::Tensor), log(x)); });
  const List x{put({0, 2}), put({3, 4, -5})};
  const List dx = lw::backward(energy, {x}, {put({10, -1}), {}}, {"x"});
  EXPECT_EQ(read(dx.at(0)), (Floats{0, 40}));
  EXPECT_EQ(read(dx.at(1)), (Floats{-6, -8, 10}));
}

TEST_P(Backward, NoiseOfATransposedInputIsTheForwards) {
  const lw::Kernel dropout = lw::kernel("dropout", {"x"}, {"seed"}, [](auto x, auto seed) {
    return where(random_bits(seed) < (1U << 31), x, 0);
  });
  const Floats dy = random_floats(35, 4);
  const lw::Tensor x = put(Floats(35, 1)).as_strided({5, 7}, {1, 5});
  const lw::Tensor dx = lw::backward(dropout, {x, 3}, {put(dy, {5, 7})}, {"x"});
  ASSERT_EQ(dx.strides(), x.strides());
  Floats mask;
  Floats expected;
  for (int i = 0; i < 35; ++i) {
    mask.push_back(lw::verify::oracle::noise(3, 0, i) < (1U << 31) ? 1 : 0);
    expected.push_back(mask[i] * dy[i % 5 * 7 + i / 5]);
  }
  EXPECT_EQ(read(dropout({x, 3})), mask);
  EXPECT_EQ(read(dx), expected);
}

TEST_P(Backward, SquaresBesideAGainAndColumns) {
  const lw::Tensor x = put({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, {3, 4});
  const lw::Tensor dy = put({1, 10, 100, 1000}, {1, 4});

  const lw::Kernel scaled = lw::kernel("scaled", {"x", "gain"}, [](auto x, auto gain) {
    return sum(x, lw::Group::block(2, 2)) * (gain * gain);
  });
  const lw::Tensor ones = put(Floats(4, 1), {2, 2});
  EXPECT_EQ(read(lw::backward(scaled, {x, put({3}, {1, 1})}, {ones}, {"gain"})), Floats{6 * 78});

  const lw::Kernel largest = lw::kernel("largest", {"x"}, [](auto x) {
    return amax(sum(x, lw::Group::block(2, 1)), lw::Group::axis(0));
  });
  // The sums are 6, 8, 10, 12 and 9, 10, 11, 12: the last column is a tie.
  EXPECT_EQ(read(lw::backward(largest, {x}, {dy}, {"x"})),
            (Floats{0, 0, 0, 500, 0, 0, 0, 500, 1, 10, 100, 500}));

  const lw::Kernel squared = lw::kernel("squared", {"x", "s"}, [](auto, auto s) {
    const lw::Value each = per_block(s, lw::Group::block(2, 1));
    return sum(each * each, lw::Group::axis(0));
  });
  const lw::Tensor s = put({1, 2, 3, 4, 5, 6, 7, 8}, {2, 4});
  EXPECT_EQ(read(lw::backward(squared, {x, s}, {dy}, {"s"})),
            (Floats{2, 40, 600, 8000, 10, 120, 1400, 16000}));
}

TEST_P(Backward, MistakesAreNamed) {
  const lw::Tensor x = put(Floats(6, 1), {2, 3});
  const lw::Tensor weight = put({1, 1, 1});
  const auto refusal_of = [&](std::initializer_list<lw::Tensors> gradients, std::string_view wanted,
                              const lw::Options& options = {}) {
    return refusal([&] { lw::backward(rms_norm(), {x, weight, 0}, gradients, {wanted}, options); });
  };
  EXPECT_EQ(refusal_of({x}, "bias"), "rms_norm: has no parameter named bias");
  EXPECT_EQ(refusal_of({x, x}, "x"), "rms_norm: got 2 gradients, but has 1 results");
  EXPECT_EQ(refusal_of({weight}, "x"),
            "rms_norm: gradients[0] has shape (3,), but its result has shape (2, 3)");
  EXPECT_EQ(refusal_of({List{x}}, "x"),
            "rms_norm: gradients[0] must be one tensor, as its result is");
  EXPECT_EQ(refusal_of({x}, "x", {.out = x}),
            "rms_norm: a backward pass takes no out and no skip_if");
}

}  // namespace
