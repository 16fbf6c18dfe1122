// Rows, blocks and columns from C++, on every device. The answers are worked by hand.
#include <numeric>

#include "every_device.h"
#include "lanewise/verify.h"

namespace {

class Groups : public OnDevice {
 protected:
  /// 0, 1, 2 and so on.
  static lw::Tensor counting(const lw::Shape& shape) {
    Floats values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
    std::iota(values.begin(), values.end(), 0.F);
    return put(values, shape);
  }
};

ON_EVERY_DEVICE(Groups);

TEST_P(Groups, ElementsUseTheirRow) {
  const lw::Kernel centre = lw::kernel("centre", {"x"}, [](lw::Value x) {
    return std::tuple(x - mean(x, lw::kRow), amax(x, lw::kRow) - amin(x, lw::kRow));
  });
  const lw::Results found = centre({put({1, 2, 6, -4, -8, -3}, {2, 3})});
  EXPECT_EQ(read(found[0]), (Floats{-2, -1, 3, 1, -3, 2}));
  EXPECT_EQ(read(found[1]), (Floats{5, 5}));
  EXPECT_EQ(lw::Tensor(found[1]).shape(), (lw::Shape{2, 1}));
}

// Intel's optimizer for SYCL on a CPU loses a negated value at a barrier.
TEST_P(Groups, ANegatedValueOutlastsItsRowsReduction) {
  const lw::Kernel by_least =
      lw::kernel("by_least", {"x"}, [](lw::Value x) { return -x * amax(-x, lw::kRow); });
  // The rows start at 0 and at 64.
  Floats expected(128);
  for (int i = 64; i < 128; ++i) expected[i] = static_cast<float>(i * 64);
  EXPECT_EQ(read(by_least({counting({2, 64})})), expected);
}

TEST_P(Groups, ASumIsTheTreeOverNeighbours) {
  // From the left this would give 1, and by halves 3.
  EXPECT_EQ(read(lw::sum(put({0x1p24, 1, 1, -0x1p24, 1}), lw::kRow)), Floats{2});
}

TEST_P(Groups, FunctionsOnTensors) {
  const lw::Tensor x = counting({3, 5});
  EXPECT_EQ(read(lw::mean(x, lw::Group::block(4))), (Floats{1.5, 4, 6.5, 9, 11.5, 14}));
  EXPECT_EQ(read(lw::amin(x, lw::Group::axis(0))), (Floats{0, 1, 2, 3, 4}));
  const lw::Tensor squares = lw::amax(x, lw::Group::block(2, 4));
  EXPECT_EQ(squares.shape(), (lw::Shape{2, 2}));
  EXPECT_EQ(read(squares), (Floats{8, 9, 13, 14}));

  const lw::Tensor out = put({0, 0, 0}, {1, 1, 3});
  lw::sum(counting({2, 2, 3}), lw::Group::axes({0, 1}), {.out = out});
  EXPECT_EQ(read(out), (Floats{18, 22, 26}));

  const List list{x, counting({4})};
  EXPECT_EQ(read(lw::mean(list, lw::Over::Tensor)), (Floats{7, 1.5}));
  EXPECT_EQ(read(lw::sum(list)), Floats{111});
  const List rows = lw::sum(list, lw::kRow);
  EXPECT_EQ(read(rows.at(0)), (Floats{10, 35, 60}));
  EXPECT_EQ(read(rows.at(1)), Floats{6});
}

TEST_P(Groups, AnInputWithAnElementForEachBlock) {
  const lw::Kernel scale = lw::kernel("scale", {"x", "scales"}, [](lw::Value x, lw::Value scales) {
    return x * per_block(scales, lw::Group::block(2));
  });
  EXPECT_EQ(read(scale({counting({2, 3}), put({2, 10, -1, 100}, {2, 2})})),
            (Floats{0, 2, 20, -3, -4, 500}));
}

TEST_P(Groups, IndexAndUniformFollowTheLogicalOrder) {
  const lw::Kernel places = lw::kernel("places", {"x"}, {"seed"}, [](lw::Value x, lw::Value seed) {
    return std::tuple(x * 0 + (lw::index(0) * 10 + lw::index(-1)), x * 0 + uniform(seed));
  });
  const lw::Tensor transposed = counting({3, 2}).as_strided({2, 3}, {1, 2});
  const std::array out{counting({2, 3}), counting({2, 3})};
  places(std::array<lw::Argument, 2>{transposed, 9}, std::array<lw::Tensors, 2>{out[0], out[1]});
  EXPECT_EQ(read(out[0]), (Floats{0, 1, 2, 10, 11, 12}));
  Floats expected;
  for (int i = 0; i < 6; ++i) {
    expected.push_back(static_cast<float>(lw::verify::oracle::noise(9, 0, i) >> 8) * 0x1p-24F);
  }
  EXPECT_EQ(read(out[1]), expected);
}

TEST_P(Groups, MistakesAreNamed) {
  const lw::Tensor x = counting({2, 3});
  EXPECT_EQ(refusal([&] { lw::sum(x, lw::Group::axis(2)); }),
            "sum: there is no axis 2: x has 2 dimensions after broadcasting");
  EXPECT_EQ(refusal([&] { lw::Group::block(24); }),
            "block has a side of 24, but each must be a power of two, up to 2^30");
  EXPECT_EQ(refusal([&] {
              lw::sum(x, lw::kRow, {.out = counting({2, 3})});
            }),
            "sum: out has shape (2, 3), but the result has shape (2, 1)");
}

// On Metal's stand-in, whose addition flushes, this runs the corrected one.
TEST_P(Groups, SumsKeepSubnormalTerms) {
  constexpr float kLeast = 0x1p-149F;
  const lw::Tensor x = put(Floats(size_t{40} * 300, 3 * kLeast), {40, 300});
  EXPECT_EQ(read(lw::sum(x)), Floats{36000 * kLeast});
  EXPECT_EQ(read(lw::sum(x, lw::kRow)), Floats(40, 900 * kLeast));
  EXPECT_EQ(read(lw::sum(x, lw::Group::axis(0))), Floats(300, 120 * kLeast));
  EXPECT_EQ(read(lw::sum(put({0x1.8p-126, -0x1p-126}), lw::kRow)), Floats{0x1p-127});
}

TEST_P(Groups, ATotalLeavesOutTheGaps) {
  const lw::Kernel total(
      {.name = "total",
       .tensors = {"x", "y"},
       .scalars = {},
       .body = lw::spread<2>([](lw::Value x, lw::Value y) { return sum(x * y); }),
       .gaps_in = 0});
  const lw::Tensor gap;
  const List y{put({100}), put({2, 3}), put({5})};
  const auto total_of = [&](const List& x) {
    const lw::Tensor out = put({-1}, {});
    total({x, y}, {.out = out});
    return read(out)[0];
  };
  EXPECT_EQ(total_of({put({1}), put({1, 10}), put({7})}), 167);
  EXPECT_EQ(total_of({gap, put({1, 10}), put({7})}), 67);
  EXPECT_EQ(total_of({gap, gap, put({7})}), 35);
  EXPECT_EQ(total_of({gap, gap, gap}), 0);
  EXPECT_EQ(read(total({List{gap, put({1, 10}), gap}, y})), Floats{32});
}

}  // namespace
