// Kernels from generic lambdas, and the optimizer, through the public interface on every device.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <thread>
#include <vector>

#include "every_device.h"

namespace {

class Engine : public OnDevice {};

ON_EVERY_DEVICE(Engine);

TEST_P(Engine, EachTwinWritesWhatItsActivationReturns) {
  const Floats values{-7, -2, -0.25, 0.75, 2, 7};
#define EXPECT_TWIN(name, ...)                                            \
  {                                                                       \
    const lw::Tensor x = put(values);                                     \
    const Floats returned = read(lw::name(x __VA_OPT__(, ) __VA_ARGS__)); \
    lw::name##_(x __VA_OPT__(, ) __VA_ARGS__);                            \
    EXPECT_EQ(read(x), returned) << #name;                                \
  }
  EXPECT_TWIN(clamp, -1, 3)
  EXPECT_TWIN(hardtanh)
  EXPECT_TWIN(threshold, 1, -5)
  EXPECT_TWIN(relu)
  EXPECT_TWIN(relu6)
  EXPECT_TWIN(leaky_relu)
  EXPECT_TWIN(hardshrink)
  EXPECT_TWIN(abs)
  EXPECT_TWIN(hardswish)
  EXPECT_TWIN(hardsigmoid)
  EXPECT_TWIN(gelu)
  EXPECT_TWIN(gelu, "tanh")
  EXPECT_TWIN(silu)
  EXPECT_TWIN(sigmoid)
  EXPECT_TWIN(tanh)
  EXPECT_TWIN(softplus, 2, 3)
  EXPECT_TWIN(elu)
  EXPECT_TWIN(mish)
  EXPECT_TWIN(logsigmoid)
#undef EXPECT_TWIN
}

TEST_P(Engine, WhereAndQuantizedTensors) {
  const lw::Tensor x = put({-1.1, 0.25, 0.75, 100});
  const lw::Quantized codes = lw::quantize(x, 0.5, 3, lw::DType::Int8);
  EXPECT_EQ(read(lw::dequantize(codes)), (Floats{-1, 0, 1, 62}));
  EXPECT_EQ(read(lw::dequantize(lw::relu6(codes))), (Floats{0, 0, 1, 6}));

  const lw::Tensor mask = lw::cast(put({1, 0, 0, 1}), lw::DType::Bool);
  EXPECT_EQ(read(lw::where(mask, put({9}), x)), (Floats{9, 0.25, 0.75, 9}));
  lw::where(mask, -1, x, {.out = x});
  EXPECT_EQ(read(x), (Floats{-1, 0.25, 0.75, -1}));
  EXPECT_EQ(refusal([&] { lw::clamp_(x); }), "clamp_: needs min or max to clamp to");
}

TEST_P(Engine, SixteenListsWithScalars) {
  const lw::Kernel digits = lw::kernel(
      "digits", {"a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m", "n", "o", "p"},
      {"base", "offset"}, [](auto... values) {
        const std::array all{values...};
        lw::Value number = all[0];
        for (size_t k = 1; k < 16; ++k) number = number * all[16] + all[k];
        return number + all[17];
      });
  const std::vector<size_t> sizes{0, 3, 9001, 0, 1};
  const auto number_at = [](size_t row, size_t i) { return (i * 7919 + row * 31) % 65536; };
  std::vector<List> lists(16);
  for (size_t k = 0; k < 16; ++k) {
    for (size_t row = 0; row < sizes.size(); ++row) {
      Floats bits(sizes[row]);
      for (size_t i = 0; i < bits.size(); ++i) bits[i] = (number_at(row, i) >> (15 - k)) & 1;
      lists[k].push_back(put(bits));
    }
  }
  const lw::Tensor base = put({2});
  const std::vector<lw::Scalar> offsets{0.0, 1.0, 2.0, 3.0, 4.0};
  std::vector<lw::Argument> arguments(lists.begin(), lists.end());
  arguments.insert(arguments.end(), {base, offsets});

  const List results = digits(arguments, {});
  for (size_t row = 0; row < sizes.size(); ++row) {
    Floats expected(sizes[row]);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = number_at(row, i) + row;
    EXPECT_EQ(read(results.at(row)), expected) << row;
  }
}

TEST_P(Engine, APrologueRunsOncePerTensorUnlessTheCallIsSkipped) {
  const lw::Kernel add_count =
      lw::kernel("add_count", {"x"}, {"count", "too_large"}, [](auto x, auto count, auto flag) {
        assign(count, count + 1);
        assign(x, x + (count + 1));
        raise_if(x > 25, flag);
      });
  const List xs{put(Floats(20000, 0)), put({}), put({0})};
  const List counts{put({0}), put({10}), put({20})};
  const lw::Tensor flag = put({0});
  const auto call = [&](float skip) { add_count({xs, counts, flag}, {.skip_if = put({skip})}); };

  call(0);
  call(0);
  call(1);
  EXPECT_EQ(read(xs[0]), Floats(20000, 3));
  EXPECT_EQ(read(xs[2]), Floats{43});
  EXPECT_EQ(read(counts[1]), Floats{12});
  EXPECT_EQ(read(flag), Floats{0});
  call(0);
  EXPECT_EQ(read(flag), Floats{1});
}

TEST_P(Engine, SumsInTotalAndPerTensorBesideElements) {
  const lw::Kernel products = lw::kernel("products", {"x", "y"}, [](auto x, auto y) {
    return std::tuple(x * y, sum(x * y), sum(x, lw::Over::Tensor), amax(y));
  });
  const List xs{put(Floats(30000, 2)), put({}), put({1, 2})};
  const List ys{put(Floats(30000, 3)), put({}), put({-1, 5})};
  const lw::Results results = products({xs, ys});
  EXPECT_EQ(read(results[0].only().tensors.at(2)), (Floats{-1, 10}));
  EXPECT_EQ(read(results[1]), Floats{180009});
  EXPECT_EQ(read(results[2]), (Floats{60000, 0, 3}));
  EXPECT_EQ(read(results[3]), Floats{5});
}

TEST_P(Engine, ARefusedCallNamesItsTensorAndWritesNothing) {
  const lw::Kernel add = lw::kernel("add", {"x", "y"}, [](auto x, auto y) { return x + y; });
  const List xs{put({1}), put({1, 2, 3})};
  const auto with = [&](const List& ys) { return refusal([&] { add({xs, ys}, {.out = xs}); }); };
  EXPECT_EQ(with({put({1})}), "add: y has 1 tensors, but x has 2");
  EXPECT_EQ(with({put({1}), put({1, 2})}), "add: y[1] has shape (2,), but x[1] has shape (3,)");
  EXPECT_EQ(with({put({1}), xs[1].as_strided({3}, {-1}, 2)}),
            "add: out[1] overlaps y[1], and is written");
  EXPECT_EQ(with({put({1}), xs[0]}), "add: out[0] overlaps y[1], and is written");
  EXPECT_EQ(read(xs[0]), Floats{1});
  EXPECT_EQ(read(xs[1]), (Floats{1, 2, 3}));
}

TEST_P(Engine, TheCallersRoundingModeIsIgnoredAndKept) {
  const lw::Kernel add =
      lw::kernel("add", {"x"}, {"a"}, [](auto x, auto a) { return x + a + 1e-10; });
  const lw::Tensor ones = put(Floats(1 << 20, 1));
  std::fesetround(FE_UPWARD);
  const lw::Tensor sums = add({ones, 1 + 0x1p-40});
  const int after = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(after, FE_UPWARD);
  EXPECT_EQ(read(sums), Floats(1 << 20, 2));
}

TEST_P(Engine, ThreadsShareKernelsAndInputs) {
  const lw::Kernel scaled = lw::kernel(
      "scaled", {"x"}, {"a"}, [](auto x, auto a) { return std::tuple(a * x, sum(a * x)); });
  // Long enough that the pool works on the elements, and on the two lists.
  const lw::Tensor ones = put(Floats(1 << 17, 1));
  const List few(2500, ones.as_strided({2}, {1}));
  const auto work = [&](float factor) {
    for (int round = 0; round < 5; ++round) {
      const lw::Results results = scaled({ones, factor});
      EXPECT_EQ(read(results[0]), Floats(1 << 17, factor));
      EXPECT_EQ(read(results[1]), Floats{factor * (1 << 17)});
    }
    const List clamped = lw::clamp(few, few, factor);
    EXPECT_EQ(read(clamped.back()), Floats(2, 1));
  };
  std::vector<std::thread> threads;
  for (int k = 1; k <= 4; ++k) threads.emplace_back(work, k);
  for (std::thread& thread : threads) thread.join();
}

TEST_P(Engine, EveryElementPastFourGibibytesIsProcessedOnce) {
  if (!GetParam().is_host() && !GetParam().str().starts_with("cuda")) {
    GTEST_SKIP() << "this device may have no buffer that large";
  }
  const lw::Kernel increment = lw::kernel("increment", {"x"}, [](auto x) { assign(x, x + 1); });
  constexpr int64_t kSize = (int64_t{1} << 32) + 1;
  const lw::Tensor bytes = lw::Tensor::zeros({kSize}, lw::DType::UInt8, GetParam());
  increment({bytes});
  const lw::Tensor host = bytes.to(lw::Device());
  const auto* first = static_cast<const uint8_t*>(host.data());
  EXPECT_EQ(first[0], 1);
  EXPECT_EQ(std::memcmp(first, first + 1, kSize - 1), 0) << "the elements are not all alike";
}

TEST_P(Engine, AdamWWithAScalerFollowsTheFormulaAndSkipsOverflows) {
  lw::AdamW optimizer({put({1}), put({5}), put({})}, {.lr = 0.1, .eps = 0.01});
  optimizer.max_grad_norm = 2;
  lw::GradScaler scaler(GetParam(), {.init_scale = 64, .growth_interval = 2});
  double param = 1;
  double mean = 0;
  double square = 0;
  int steps = 0;
  Floats scales;
  for (const float grad : {0.5F, std::numeric_limits<float>::infinity(), -8.0F, 1.0F}) {
    optimizer.step(List{put({grad * read(scaler.scale())[0]}), {}, put({})}, scaler);
    scaler.update();
    scales.push_back(read(scaler.scale())[0]);
    EXPECT_EQ(read(optimizer.step_skipped())[0], std::isinf(grad) ? 1 : 0);
    if (std::isfinite(grad)) {
      const double clipped = grad * std::min(1.0, 2 / (std::abs(grad) + 1e-6));
      ++steps;
      mean = 0.9 * mean + 0.1 * clipped;
      square = 0.999 * square + 0.001 * clipped * clipped;
      const double spread = std::sqrt(square / (1 - std::pow(0.999, steps))) + 0.01;
      param = param * (1 - 0.1 * 0.01) - 0.1 * mean / (1 - std::pow(0.9, steps)) / spread;
      EXPECT_EQ(read(optimizer.grad_norm())[0], std::abs(grad));
    }
    EXPECT_NEAR(read(optimizer.params()[0])[0], param, 1e-6);
  }
  EXPECT_EQ(scales, (Floats{64, 32, 32, 64}));
  EXPECT_EQ(read(optimizer.params()[1]), Floats{5});
  EXPECT_EQ(read(optimizer.state("step")[0]), Floats{3});
  EXPECT_EQ(read(optimizer.state("step")[1]), Floats{0});
}

/// The bytes of the parameters, the moments and the scale. Gradients range from subnormal to
/// clipped, and some steps overflow.
std::string after_training(lw::Device device, lw::DType dtype) {
  static const lw::Kernel draw =
      lw::kernel("draw", {"like"}, {"seed", "scale"}, [](auto like, auto seed, auto scale) {
        const lw::Value uniform = cast(random_bits(seed) >> 8, lw::DType::Float32) * 0x1p-23 - 1;
        return cast(uniform * scale, like.dtype());
      });
  const auto random = [&](int seed, double scale) {
    List tensors;
    for (const int size : {0, 1, 33, 8193, 20000}) {
      tensors.push_back(lw::Tensor::empty({size}, dtype));
    }
    draw({tensors, seed, scale}, {.out = tensors});
    for (lw::Tensor& tensor : tensors) tensor = tensor.to(device);
    return tensors;
  };
  lw::AdamW optimizer(random(100, 1));
  optimizer.max_grad_norm = 2;
  lw::GradScaler scaler(device, {.init_scale = 100, .growth_interval = 7});
  for (int step = 0; step < 100; ++step) {
    const double size = step % 13 == 3 ? INFINITY : std::pow(10.0, std::min(step - 40, step % 5));
    optimizer.step(random(step, size), scaler);
    scaler.update();
  }
  std::string bytes;
  for (const List& list : {optimizer.params(), optimizer.state("exp_avg"),
                           optimizer.state("exp_avg_sq"), List{scaler.scale()}}) {
    for (const lw::Tensor& tensor : list) {
      const lw::Tensor host = tensor.to(lw::Device());
      bytes.append(static_cast<const char*>(host.data()), host.size() * size_of(host.dtype()));
    }
  }
  return bytes;
}

TEST_P(Engine, AHundredStepsGiveTheCpusBits) {
  for (const lw::DType dtype : {lw::DType::Float32, lw::DType::BFloat16}) {
    EXPECT_TRUE(after_training(GetParam(), dtype) == after_training({}, dtype)) << name(dtype);
  }
}

TEST_P(Engine, OptimizersThatShareAScalerSkipAlone) {
  lw::Adam good({put({1})}, {.lr = 0.5, .eps = 0});
  lw::Adam bad({put({1})});
  lw::GradScaler scaler(GetParam(), {.init_scale = 4});
  bad.step(List{put({std::nanf("")})}, scaler);
  good.step(List{put({4})}, scaler);
  scaler.update();
  EXPECT_NEAR(read(good.params()[0])[0], 0.5, 1e-6);
  EXPECT_EQ(read(bad.params()[0]), Floats{1});
  EXPECT_EQ(read(scaler.scale()), Floats{2});
}

TEST_P(Engine, AStepNeedsAGradientOfTheRightShapeForEachParameter) {
  lw::Adam optimizer({put({1}), put({2})});
  const auto with = [&](const auto& grads) { return refusal([&] { optimizer.step(grads); }); };
  EXPECT_EQ(with(List{put({1})}), "adam: grads has 1 tensors, but params has 2");
  EXPECT_EQ(with(put({1})), "adam: grads has 1 tensors, but params has 2");
  EXPECT_EQ(with(List{put({1}), put({1, 2})}),
            "adam: grads[1] has shape (2,), but params[1] has shape (1,)");
  EXPECT_EQ(read(optimizer.params()[0]), Floats{1});
}

TEST_P(Engine, AStepWithoutGradientsIsNoOverflow) {
  lw::Adam optimizer({put({1})});
  lw::GradScaler scaler(GetParam(), {.init_scale = 4});
  for (const lw::Tensor& grad : {put({std::nanf("")}), lw::Tensor()}) {
    optimizer.step(grad, scaler);
    scaler.update();
  }
  EXPECT_EQ(read(optimizer.step_skipped()), Floats{0});
  EXPECT_EQ(read(scaler.scale()), Floats{2});
}

// The expected values are PyTorch's, in float64, for p = 1 and the gradients 0.5, -2 and -1.
TEST_P(Engine, EachOptimizerStartsItsStateAndTakesItsOptions) {
  const auto after = [](auto optimizer) {
    for (const float grad : {0.5F, -2.0F, -1.0F}) optimizer.step(put({grad}));
    return read(optimizer.params()[0])[0];
  };
  EXPECT_NEAR(after(lw::SGD({put({1})}, {.lr = 0.1, .momentum = 0.9, .dampening = 0.5})), 1.1045000,
              1e-6);
  EXPECT_NEAR(after(lw::ASGD({put({1})}, {.lr = 0.1, .lambd = 0.2})), 1.1842953, 1e-6);
  EXPECT_NEAR(after(lw::Adagrad({put({1})}, {.lr = 0.1, .initial_accumulator_value = 2})),
              1.0838057, 1e-6);
  EXPECT_NEAR(after(lw::RMSprop({put({1})}, {.momentum = 0.5, .centered = true})), 1.0141674, 1e-6);
  EXPECT_NEAR(after(lw::Adadelta({put({1})}, {.eps = 0.01})), 1.3875316, 1e-6);
  EXPECT_NEAR(after(lw::Rprop({put({1})}, {.lr = 0.1})), 0.9500000, 1e-6);
  EXPECT_NEAR(after(lw::Adamax({put({1})}, {.lr = 0.1})), 0.9850219, 1e-6);
  EXPECT_NEAR(after(lw::NAdam({put({1})}, {.lr = 0.1})), 1.0484352, 1e-6);
  EXPECT_NEAR(after(lw::RAdam({put({1})}, {.lr = 0.1})), 1.1199553, 1e-6);
  // These two move by lr, and by lr times the parameter: down, up and up.
  EXPECT_NEAR(after(lw::Lion({put({1})}, {.lr = 0.1})), 1.1, 1e-6);
  EXPECT_NEAR(after(lw::LAMB({put({1})}, {.lr = 0.1})), 0.9 * 1.1 * 1.1, 1e-6);
}

struct DeclaredOptions {
  double lr = 0.25;
  bool brakes = false;

  lw::Recipe recipe() const {
    static const lw::Rule rule{
        .kernel = lw::kernel("declared", {"params", "grads", "rate", "brake"}, {"lr", "brakes"},
                             [](auto p, auto g, auto rate, auto brake, auto, auto) {
                               const auto step = rate * g;
                               return std::tuple(p - (brake.present() ? step * brake : step), rate,
                                                 brake);
                             }),
        .state = {{.name = "rate", .first = "lr"},
                  {.name = "brake", .first = 0.5, .needs = {"brakes"}}}};
    return {&rule, {lr, brakes}};
  }
};

TEST_P(Engine, AUsersRuleDeclaresItsState) {
  for (const bool brakes : {false, true}) {
    lw::OptimizerOf<DeclaredOptions> optimizer({put({1})}, {.brakes = brakes});
    optimizer.step(put({1}));
    EXPECT_EQ(optimizer.state("brake")[0].view().present(), brakes);
    EXPECT_EQ(read(optimizer.params()[0]), Floats{brakes ? 0.875F : 0.75F});
  }
  lw::Rule misspelt = *DeclaredOptions().recipe().rule;
  misspelt.state[0].name = "rat";
  EXPECT_EQ(refusal([&] { lw::FusedStep{misspelt}; }),
            "declared: the rule declares 'rat', but its kernel has no such state");
}

TEST_P(Engine, AnOptimizerCountsItsSkips) {
  lw::Adam optimizer({put({1}), put({2})});
  optimizer.max_grad_norm = 1;
  for (const float grad : {INFINITY, 1.0F, NAN}) optimizer.step(List{put({1}), put({grad})});
  EXPECT_EQ(read(lw::cast(optimizer.skipped_steps(), lw::DType::Float32)), Floats{2});
}

TEST_P(Engine, BFloat16KeepsSmallUpdatesWithAPrecision) {
  const auto mean_after = [](const lw::Precision& precision) {
    const lw::Tensor param = lw::cast(put(Floats(1000, 1)), lw::DType::BFloat16);
    const lw::Tensor grad = put(Floats(1000, 1));
    lw::SGD optimizer({param}, {}, precision);
    for (int step = 0; step < 100; ++step) optimizer.step(grad);
    EXPECT_EQ(optimizer.state("master_remainder")[0].view().present(), precision.master_weights);
    const Floats values = read(lw::cast(param, lw::DType::Float32));
    return std::accumulate(values.begin(), values.end(), 0.0) / 1000;
  };
  EXPECT_EQ(mean_after({}), 1);
  EXPECT_NEAR(mean_after({.rounding = lw::Rounding::Stochastic}), 0.9, 0.003);
  EXPECT_EQ(mean_after({.master_weights = true}), 0.8984375);
  EXPECT_EQ(refusal([&] { mean_after({.rounding = lw::Rounding::Up}); }),
            "sgd: rounding is up, but must be nearest_even or stochastic");
}

}  // namespace
