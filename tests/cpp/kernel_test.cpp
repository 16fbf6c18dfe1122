// Writing and calling kernels from C++, on every device. The answers are worked by hand, or are
// the C library's.
#include <cmath>
#include <limits>
#include <memory>

#include "every_device.h"
#include "lanewise/functions.h"

namespace {

using Kernels = OnDevice;
ON_EVERY_DEVICE(Kernels);

TEST_P(Kernels, CompoundAssignmentChangesTheVariableAlone) {
  const lw::Kernel steps = lw::kernel("steps", {"x"}, [](auto x) {
    auto bits = cast(x, lw::DType::Int32);
    bits <<= 4;
    bits |= 0b1011;
    bits &= 0b1111110;
    bits ^= 0b110;
    bits >>= 1;
    (x += 5) *= 3;
    x -= 2;
    x /= 4;
    return std::tuple(x, cast(bits, lw::DType::Float32));
  });
  const lw::Tensor x = put({1, 9});
  const lw::Results found = steps({x});
  EXPECT_EQ(read(found[0]), (Floats{4, 10}));
  EXPECT_EQ(read(found[1]), (Floats{0b1110, 0b1110}));
  EXPECT_EQ(read(x), (Floats{1, 9}));
}

TEST_P(Kernels, FunctionsTakeTensors) {
  const Floats values{0.25, 1.75, 2.5};
  const lw::Tensor x = put(values);
  const auto expect = [&](const char* name, const lw::Tensor& y, double (*function)(double)) {
    for (size_t i = 0; const float found : read(y))
      EXPECT_FLOAT_EQ(found, static_cast<float>(function(values[i++]))) << name;
  };
#define EXPECT_AS_IN_C(name) expect(#name, lw::name(x), std::name)
  EXPECT_AS_IN_C(sqrt);
  EXPECT_AS_IN_C(exp);
  EXPECT_AS_IN_C(exp2);
  EXPECT_AS_IN_C(expm1);
  EXPECT_AS_IN_C(log);
  EXPECT_AS_IN_C(log2);
  EXPECT_AS_IN_C(log1p);
  EXPECT_AS_IN_C(sin);
  EXPECT_AS_IN_C(cos);
  EXPECT_AS_IN_C(erf);
  EXPECT_AS_IN_C(floor);
  EXPECT_AS_IN_C(ceil);
  EXPECT_AS_IN_C(trunc);
  expect("round", lw::round(x), std::nearbyint);
  expect("rsqrt", lw::rsqrt(x), [](double v) { return 1 / std::sqrt(v); });
  expect("pow", lw::pow(3, x), [](double v) { return std::pow(3, v); });

  EXPECT_EQ(read(lw::min(x, 2)), (Floats{0.25, 1.75, 2}));
  EXPECT_EQ(read(lw::max(2, x)), (Floats{2, 2, 2.5}));
  EXPECT_EQ(read(lw::fma(2, x, 1)), (Floats{1.5, 4.5, 6}));
  EXPECT_EQ(read(lw::lerp(0, 4, x)), (Floats{1, 7, 10}));
  EXPECT_EQ(read(lw::copysign(x, lw::sign(put({-2, 3, -1})))), (Floats{-0.25, 1.75, -2.5}));

  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const lw::Tensor odd = put({1, NAN, kInfinity, -kInfinity});
  EXPECT_EQ(read(lw::nan_to_num(odd, 2, 3, 4)), (Floats{1, 2, 3, 4}));
  EXPECT_EQ(read(lw::where(lw::isnan(odd), 1.0, 0.0)), (Floats{0, 1, 0, 0}));
  EXPECT_EQ(read(lw::where(lw::isinf(odd), 1.0, 0.0)), (Floats{0, 0, 1, 1}));
  EXPECT_EQ(read(lw::where(lw::isfinite(odd), 1.0, 0.0)), (Floats{1, 0, 0, 0}));
  EXPECT_EQ(read(List(lw::sqrt(List{x, put({4, 9})}))[1]), (Floats{2, 3}));
}

TEST_P(Kernels, FunctionsOfNumbersAndAsBodiesStillMeanValues) {
  const lw::Kernel scaled = lw::kernel(
      "scaled", {"x"}, [](auto x) { return x * lw::max(lw::sqrt(4.0), lw::fma(1, 2, 3)); });
  EXPECT_EQ(read(scaled({put({1, 2})})), (Floats{5, 10}));
  EXPECT_EQ(read(lw::kernel("root", {"x"}, lw::sqrt)({put({4, 9})})), (Floats{2, 3}));
  EXPECT_EQ(read(lw::kernel("least", {"x"}, {"a"}, lw::min)({put({4, 9}), 5})), (Floats{4, 5}));
}

TEST_P(Kernels, ACallGivesItsOutBack) {
  const lw::Tensor x = put({-1, 4});
  const List places{put({0, 0}), put({0, 0})};
  EXPECT_EQ(read(lw::sqrt(lw::relu(x, {.out = places[0]}))), (Floats{0, 2}));
  EXPECT_EQ(read(places[0]), (Floats{0, 4}));
  const List both = lw::abs(List{x, x}, {.out = places});
  EXPECT_EQ(both.at(1).data(), places[1].data());
  EXPECT_EQ(refusal([&] { return lw::Tensor(lw::abs(x, {.out = places[0].view()})); }),
            "a call gave no result (a View as out is not given back), but one was expected");

  const lw::Kernel pair =
      lw::kernel("pair", {"x"}, [](auto v) { return std::tuple(v + 1, v * 2); });
  const lw::Results mixed =
      pair(std::array{lw::Argument(x)}, std::array<lw::Tensors, 2>{{{}, places[1]}});
  EXPECT_EQ(read(mixed[0]), (Floats{0, 5}));
  EXPECT_EQ(lw::Tensor(mixed[1]).data(), places[1].data());

  const lw::Tensor targets = lw::Tensor::zeros({2}, lw::DType::Int32, GetParam());
  const lw::Tensor losses =
      lw::cross_entropy(put({1, 2, 3, 4}, {2, 2}), targets, {.reduction = "none"}, {.out = x});
  EXPECT_EQ(losses.data(), x.data());
  EXPECT_EQ(losses.shape(), x.shape());

  const std::vector<lw::Quantized> codes =
      lw::quantize(List{put({-1, 2})}, 0.5, 0, lw::DType::Int8);
  const std::vector<lw::Quantized> same = lw::relu(codes, {.out = codes});
  EXPECT_EQ(same.at(0).codes().data(), codes[0].codes().data());
  EXPECT_EQ(read(lw::dequantize(same[0])), (Floats{0, 2}));
}

TEST(Results, KeepATemporaryOutAliveAndNoLonger) {
  Floats values{-1, 2};
  std::weak_ptr<void> owner;
  const auto view = [&] {
    const auto made = std::make_shared<int>();
    owner = made;
    return lw::Tensor(values.data(), lw::DType::Float32, {2}, {}, {}, made);
  };
  const lw::Tensor x(values.data(), lw::DType::Float32, {2});
  for (int round = 0; round < 2; ++round) {
    {
      const lw::Results kept = lw::relu(x, {.out = view()});
      lw::relu(lw::Tensor::zeros({3}, x.dtype()), {.out = lw::Tensor::zeros({3}, x.dtype())});
      EXPECT_FALSE(owner.expired());
      EXPECT_EQ(lw::Tensor(kept).shape(), lw::Shape{2});
    }
    EXPECT_TRUE(owner.expired());
  }
}

TEST_P(Kernels, MatchBySizeAndReadAndRaiseOneFlag) {
  const lw::Kernel add =
      lw::by_size(lw::kernel("add", {"x", "y"}, {"flag"}, [](auto x, auto y, auto flag) {
        raise_if(x > 100, flag);
        return x + y;
      }));
  const lw::Tensor flag = put({0});
  const List x{put({1, 2, 3, 4, 5, 6}).as_strided({2, 3}, {1, 2}), put({1, 200}, {2, 1})};
  const List y{put({10, 20, 30, 40, 50, 60}), put({10, 20})};
  for (int call = 0; call < 2; ++call) {  // the first raises the flag, and so skips the second
    add({x, y, flag}, {.out = y, .skip_if = flag});
    EXPECT_EQ(read(y[0]), (Floats{11, 22, 33, 44, 55, 66}));
    EXPECT_EQ(read(y[1]), (Floats{11, 220}));
    EXPECT_EQ(read(flag), Floats{1});
  }
  EXPECT_EQ(lw::Tensor(add({x[0], y[0], flag})).strides(), x[0].strides());
  EXPECT_EQ(refusal([&] {
              add({x, List{y[0], put({1})}, flag});
            }),
            "add: y[1] has 1 elements, but x[1] has 2");
  EXPECT_EQ(refusal([&] {
              lw::backward(add, {x[1], y[1], flag}, {x[1]}, {"x"});
            }),
            "add: y has shape (2,), but x has shape (2, 1), and gradients need one shape");
}

}  // namespace
