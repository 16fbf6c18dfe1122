// The layers and a row's parts from C++, on every device. The answers are worked by hand.
#include <cmath>
#include <numbers>

#include "every_device.h"

namespace {

class Layers : public OnDevice {
 protected:
  static void expect_near(const lw::Tensor& found, const Floats& expected) {
    const Floats values = read(found);
    ASSERT_EQ(values.size(), expected.size());
    for (size_t i = 0; i < values.size(); ++i) EXPECT_NEAR(values[i], expected[i], 1e-4) << i;
  }

  static lw::Tensor classes(const Floats& values) {
    return lw::cast(put(values), lw::DType::Int32);
  }
};

ON_EVERY_DEVICE(Layers);

constexpr float kLog2 = std::numbers::ln2_v<float>;
const float kLog3 = std::log(3.F);

TEST_P(Layers, Norms) {
  const lw::Tensor x = put({1, 7, -5, 5}, {2, 2});
  const lw::Tensor weight = put({5, 10});
  expect_near(lw::rms_norm(x), {0.2, 1.4, -1, 1});
  expect_near(lw::rms_norm(x, weight, 75, {.offset = 5}), {1, 10.5, -5, 7.5});
  expect_near(lw::layer_norm(x, weight, put({1, 2})), {-4, 12, -4, 12});
}

TEST_P(Layers, AResidualIsAddedInPlace) {
  const lw::Tensor x = put({1, 3});
  const lw::Tensor residual = put({0, 4});
  lw::rms_norm(x, {}, 0, {.residual = residual, .sum = residual}, {.out = x});
  expect_near(x, {0.2, 1.4});
  expect_near(residual, {1, 7});
}

TEST_P(Layers, SoftmaxesOfAList) {
  const List xs{put({0, kLog3}), put({9, 9, 9, 9}, {2, 2})};
  const List found = lw::softmax(xs);
  expect_near(found[0], {0.25, 0.75});
  expect_near(found[1], {0.5, 0.5, 0.5, 0.5});
  expect_near(lw::log_softmax(xs[0]), {-2 * kLog2, kLog3 - 2 * kLog2});
  expect_near(lw::logsumexp(xs[1]), {9 + kLog2, 9 + kLog2});
}

TEST_P(Layers, TheLossAndItsGradient) {
  const lw::Tensor logits = put({0, kLog3, 5, 5, 1, 2}, {3, 2});
  const lw::Tensor target = classes({0, 1, -100});
  expect_near(lw::cross_entropy(logits, target), {1.5F * kLog2});
  const lw::Tensor each = lw::cross_entropy(logits, target, {.reduction = "none"});
  EXPECT_EQ(each.shape(), lw::Shape{3});
  expect_near(each, {2 * kLog2, kLog2, 0});

  const lw::Kernel loss = lw::kernel("loss", {"logits", "target"}, [](lw::Value z, lw::Value t) {
    return lw::cross_entropy(z, t);
  });
  const lw::Tensor column = target.as_strided({3, 1}, {1, 1});
  expect_near(lw::backward(loss, {logits, column}, {put({2}, {})}, {"logits"}),
              {-0.75, 0.75, 0.5, -0.5, 0, 0});
}

TEST_P(Layers, Gates) {
  expect_near(lw::swiglu(put({1, 2})), {1.4621});
  expect_near(lw::swiglu(put({1}), put({2})), {1.4621});
  expect_near(lw::geglu(put({1, 2})), {1.6824});
  expect_near(lw::geglu(put({1}), put({2}), "none"), {1.6827});
}

TEST_P(Layers, RopeTurnsWhatItsTablesCover) {
  const lw::Tensor x = put({1, 2, 3, 4, 5});
  const lw::Tensor zeros = put({0, 0, 0, 0});
  const lw::Tensor ones = put({1, 1, 1, 1});
  EXPECT_EQ(read(lw::rope(x, zeros, ones)), (Floats{-3, -4, 1, 2, 5}));
  EXPECT_EQ(read(lw::rope(x, zeros, ones, true)), (Floats{-2, 1, -4, 3, 5}));
}

TEST_P(Layers, PartsAndTheirGradient) {
  const lw::Kernel gated = lw::kernel("gated", {"x"}, [](lw::Value x) {
    const std::vector<lw::Value> parts = split(x, {2, 2, -1});
    return lw::concat({parts[2], parts[0] * parts[1]});
  });
  const lw::Tensor x = put({1, 2, 3, 4, 5});
  EXPECT_EQ(read(gated({x})), (Floats{5, 3, 8}));
  EXPECT_EQ(read(lw::backward(gated, {x}, {put({1, 10, 100})}, {"x"})),
            (Floats{30, 400, 10, 200, 1}));
}

TEST_P(Layers, ABadArgumentIsNamed) {
  const lw::Tensor x = put({1, 2, 3});
  EXPECT_EQ(refusal([&] { lw::swiglu(x, {}, {.out = x}); }),
            "swiglu: gate is 3 wide, which does not split into 2 equal parts");
  EXPECT_TRUE(refusal([&] {
                lw::rms_norm(x, put({1, 2}), 0, {}, {.out = x});
              }).starts_with("rms_norm: weight has shape (2,)"));
  EXPECT_EQ(read(x), (Floats{1, 2, 3}));
}

}  // namespace
