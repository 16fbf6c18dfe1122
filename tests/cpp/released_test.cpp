// A program written against the public headers of version 0.1.0. It must compile and pass as it is.
// tests/vulkan, tests/metal and tests/cpp/sycl use the headers of those back ends.

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "lanewise/catalogue.h"
#include "lanewise/lanewise.h"
#include "lanewise/metal.h"
#include "lanewise/sycl.h"
#include "lanewise/verify.h"

namespace {

namespace lw = lanewise;
using Floats = std::vector<float>;

template <class T = float>
lw::Tensor tensor(const std::vector<T>& values, lw::DType dtype = lw::DType::Float32) {
  const lw::Tensor made = lw::Tensor::empty({static_cast<int64_t>(values.size())}, dtype);
  std::ranges::copy(values, static_cast<T*>(made.data()));
  return made;
}

template <class T = float>
std::vector<T> read(const lw::Tensor& dense) {
  const auto* first = static_cast<const T*>(dense.data());
  return {first, first + dense.size()};
}

lw::Tensor zero(lw::DType dtype = lw::DType::Float32) { return lw::Tensor::zeros({}, dtype); }

// A model's file may hold these numbers.
static_assert(lw::DType{0} == lw::DType::Bool && lw::DType{4} == lw::DType::Int64 &&
              lw::DType{11} == lw::DType::Float32 && lw::DType{16} == lw::DType::Float8E5M2FNUZ);
static_assert(lw::Rounding{4} == lw::Rounding::Stochastic && lw::kRoundingCount == 5);
static_assert(lw::kDTypeCount >= 17 && lw::kMaxRank >= 32 && lw::kMaxParameters >= 64 &&
              lw::kMaxListLength >= 1 << 24);
static_assert(lw::size_of(lw::DType::BFloat16) == 2 && lw::name(lw::DType::UInt8) == "uint8" &&
              lw::name(lw::Rounding::Up) == "up");
static_assert(lw::is_float(lw::DType::Float8E5M2) && lw::is_signed(lw::DType::Int8) &&
              lw::is_unsigned(lw::DType::UInt64) && !lw::is_integer(lw::DType::Bool));
static_assert(std::is_same_v<decltype(lw::sycl_device({})), lw::Device>);
static_assert(std::is_same_v<decltype(lw::metal::locate({}).offset), size_t>);
static_assert(std::is_base_of_v<std::runtime_error, lw::DeviceError> &&
              std::is_base_of_v<std::bad_alloc, lw::OutOfMemory>);

TEST(Released, DevicesAndTensors) {
  const lw::Device cpu("cpu");
  EXPECT_TRUE(cpu.is_host() && cpu.str() == "cpu");
  EXPECT_EQ(lw::Device::from_dlpack(cpu.dlpack_type(), 0), cpu);
  lw::set_num_threads(0);
  EXPECT_GT(lw::get_num_threads(), 0);
  lw::set_simd_target(lw::simd_targets().front());
  EXPECT_EQ(lw::get_simd_target(), lw::simd_targets().front());
  lw::synchronize(cpu, lw::Stream{});
  EXPECT_EQ(lw::parse_dtype("int16"), lw::DType::Int16);
  EXPECT_EQ(lw::parse_rounding("down"), lw::Rounding::Down);

  const float memory[] = {1, 2, 3, 4};
  const lw::Tensor fixed(memory, lw::DType::Float32, {2, 2});
  const lw::View view = fixed.view();
  EXPECT_TRUE(view.present() && view.rank == 2 && view.strides[0] == 2 && !view.writable);
  EXPECT_EQ(read(lw::relu(fixed.as_strided({2}, {2}, 1).to(cpu))), (Floats{2, 4}));
  EXPECT_THROW(lw::relu_(fixed), lw::ValueError);
  const lw::Tensors foreign(
      &view, [](const void* list, size_t) { return *static_cast<const lw::View*>(list); }, 1, true);
  const std::vector<lw::Tensor> list = lw::abs(foreign);
  EXPECT_EQ(list.at(0).shape(), (lw::Shape{2, 2}));
}

TEST(Released, Activations) {
  const lw::Tensor x = tensor({-4, 0.25, 8});
  const auto expect = [&](const lw::Tensor& found, auto in_place, auto on_values) {
    const lw::Tensor copy = tensor(read(x));
    in_place(copy);
    EXPECT_EQ(read(copy), read(found));
    EXPECT_EQ(read(lw::kernel("own", {"x"}, on_values)({x})), read(found));
  };
#define EXPECT_THREE_FORMS(name, ...)                                         \
  expect(                                                                     \
      lw::name(x __VA_OPT__(, ) __VA_ARGS__),                                 \
      [](const lw::Tensor& t) { lw::name##_(t __VA_OPT__(, ) __VA_ARGS__); }, \
      [](lw::Value v) { return lw::name(v __VA_OPT__(, ) __VA_ARGS__); })
  EXPECT_THREE_FORMS(clamp, -1, 2.5);
  EXPECT_THREE_FORMS(hardtanh);
  EXPECT_THREE_FORMS(threshold, 1, 7);
  EXPECT_THREE_FORMS(relu);
  EXPECT_THREE_FORMS(relu6);
  EXPECT_THREE_FORMS(leaky_relu);
  EXPECT_THREE_FORMS(hardshrink);
  EXPECT_THREE_FORMS(abs);
  EXPECT_THREE_FORMS(hardswish);
  EXPECT_THREE_FORMS(hardsigmoid);
  EXPECT_THREE_FORMS(gelu);
  EXPECT_THREE_FORMS(gelu, "tanh");
  EXPECT_THREE_FORMS(silu);
  EXPECT_THREE_FORMS(sigmoid);
  EXPECT_THREE_FORMS(tanh);
#undef EXPECT_THREE_FORMS
  lw::clamp(x, {}, 1, {.out = x, .skip_if = zero()});
  EXPECT_EQ(read(x), (Floats{-4, 0.25, 1}));
}

TEST(Released, CastsAndQuantizedTensors) {
  const lw::Tensor x = tensor({-1.5, 300});
  const lw::Tensor bytes = lw::cast(x, lw::DType::Int8, lw::Rounding::Down, true);
  EXPECT_EQ(read<int8_t>(bytes), (std::vector<int8_t>{-2, 127}));
  EXPECT_EQ(read<uint32_t>(lw::bitcast(x, lw::DType::UInt32))[0], 0xBFC00000);
  const lw::Results words = lw::split_words(lw::cast(x, lw::DType::Float64));
  EXPECT_EQ(read<double>(lw::join_words(words[0], words[1]))[1], 300);
  EXPECT_EQ(read(lw::where(tensor<uint8_t>({1, 0}, lw::DType::Bool), x, 2)), (Floats{-1.5, 2}));

  const lw::Quantized q = lw::quantize(x, 0.5, 3, lw::DType::Int8);
  EXPECT_EQ(q.quantization().dtype(), q.codes().dtype());
  EXPECT_EQ(read(lw::dequantize(lw::relu(q))), (Floats{0, 62}));
  const lw::Kernel twice = lw::kernel("twice", {"x"}, [](auto v) { return v * 2; });
  const lw::Operand in[] = {q};
  EXPECT_EQ(read(lw::run(twice, in, {})), (Floats{-3, 124}));
  EXPECT_LE(lw::added_tensors(in, {}), 2U);
}

TEST(Released, WhatABodyCanUse) {
  const auto body = [](lw::Value x, lw::Value n, lw::Value step, lw::Value flag, lw::Value fast) {
    if (!lw::is_float(x.dtype())) lw::refuse_dtype(x, "must be a float");
    lw::require(fast, fast, "must be set");
    lw::assign(step, step + 1);
    lw::skip_if(step > 5);
    lw::raise_if(lw::isnan(x) | !lw::isfinite(x) | (x >= 4), flag);
    const lw::Value bits = ((n << 2) >> 1 ^ ~n) & 7;
    const lw::Value whole = lw::floor_divide(bits, 2) + lw::remainder(n, 2);
    const lw::Value one = lw::exp(lw::log(lw::rsqrt(lw::sign(x)))) + lw::erf(lw::expm1(x - x));
    const lw::Value noise = lw::mix(lw::random_bits(3), lw::element_index() + lw::tensor_index());
    const lw::Value same = lw::cast(x, lw::DType::Float16, lw::Rounding::Stochastic, true, noise);
    const lw::Value rounded = lw::min(lw::floor(x), lw::max(lw::ceil(x), lw::round(-x)));
    const lw::Value y = lw::fma(lw::lerp(same, rounded, 0.5), one, lw::promote(whole, x));
    return std::tuple(fast ? lw::where(x != 0, y, 0) : x, lw::sum(lw::sqrt(x)) / 2,
                      lw::amax(lw::cast(lw::abs(x), lw::accumulator()), lw::Over::Tensor));
  };
  const lw::Kernel kernel = lw::kernel("all", {"x", "n"}, {"step", "flag", "fast"}, body);
  const lw::Tensor step = zero(), flag = zero(), total = zero();
  const lw::Tensor x = tensor({1, 4}), n = tensor<int32_t>({1, 2}, lw::DType::Int32);
  const lw::Tensor y = tensor({0, 0}), largest = tensor({0});
  const lw::Argument arguments[] = {x, n, step, flag, true};
  const lw::Tensors out[] = {y, total, largest};
  kernel(arguments, out);
  EXPECT_EQ(read(y), (Floats{4, 4}));
  EXPECT_EQ((Floats{read(total)[0], read(largest)[0], read(step)[0], read(flag)[0]}),
            (Floats{1.5, 4, 1, 1}));
  const lw::Argument integers[] = {n, n, step, flag, true};
  EXPECT_THROW(kernel(integers, out), lw::TypeError);
}

TEST(Released, PlansAndHosts) {
  const lw::Kernel scale({.name = "scale",
                          .tensors = {"x"},
                          .scalars = {"by"},
                          .body = lw::spread<2>([](auto x, auto by) { return x * by; }),
                          .broadcasts = false,
                          .gaps_in = -1});
  EXPECT_EQ(scale.definition().scalars.at(0), "by");
  const std::vector<lw::Tensor> xs{tensor({1}), tensor({2}), tensor({3})};
  const std::vector<lw::Scalar> factors{2.0, 10.0};
  const lw::Argument arguments[] = {xs, factors};
  const lw::Tensors out[] = {xs};
  const size_t groups[] = {2, 1};
  lw::KeptPlan plan(scale);
  plan->bind(scale, lw::Call{.arguments = arguments, .out = out, .groups = groups});
  EXPECT_TRUE(plan->device().is_host() && plan->elements() == 3 && !plan->writes(0));
  EXPECT_TRUE(plan->results() == 1 && plan->is_list(0) && !plan->emit("cuda", "sm_75").empty());
  plan->run();
  EXPECT_EQ((Floats{read(xs[1])[0], read(xs[2])[0]}), (Floats{4, 30}));

  struct Counting : lw::Host {
    lw::Tensor allocate(const lw::View& wanted) override {
      ++calls;
      return Host::allocate(wanted);
    }
    void run(lw::Plan& bound, lw::Stream stream) override {
      ++calls;
      Host::run(bound, stream);
    }
    int calls = 0;
  } host;
  const lw::Results results = scale({xs[0], lw::Scalar::constant(3)}, {.host = &host});
  EXPECT_EQ(read(results.only().tensors.at(0)), Floats{6});
  EXPECT_EQ(host.calls, 2);
}

TEST(Released, NormsAndScaling) {
  const std::vector<lw::Tensor> grads{tensor({6}), tensor({-8})};
  const lw::Tensor found = zero(), scale = tensor({4}), tracker = zero(lw::DType::Int32);
  lw::unscale_(grads, found, 0.5);
  EXPECT_EQ(read(lw::norm(grads, 1, true)), (Floats{3, 4}));
  EXPECT_EQ(read(lw::clip_grad_norm_(grads, 100)), Floats{5});
  lw::clip_grads_with_norm_(grads, 50, tensor({100}));
  lw::clip_grad_value_(grads, 1.75);
  EXPECT_EQ((Floats{read(grads[0])[0], read(grads[1])[0]}), (Floats{1.5, -1.75}));
  lw::update_scale_(scale, tracker, found, 2, 0.5, 1);
  EXPECT_EQ(read(scale), Floats{8});
}

// One step against a positive gradient, with a scaler, clipping and noise.
template <class Optimizer>
void expect_descent(const char* state, const decltype(Optimizer::options)& options) {
  const lw::Tensor param = tensor({1, 1});
  Optimizer optimizer({param}, options, {.rounding = lw::Rounding::Stochastic, .seed = 1});
  optimizer.max_grad_norm = 10;
  optimizer.options.lr = 0.01;
  lw::GradScaler scaler({}, {.init_scale = 4, .growth_interval = 1});
  optimizer.step(std::vector{tensor({12, 16})}, scaler);
  scaler.update();
  EXPECT_LT(read(optimizer.params().at(0))[0], 1) << state;
  EXPECT_EQ(optimizer.state(state).at(0).shape(), param.shape());
  EXPECT_EQ((Floats{read(optimizer.grad_norm())[0], read(optimizer.step_skipped())[0],
                    read(scaler.scale())[0]}),
            (Floats{5, 0, 8}));
}

TEST(Released, Optimizers) {
  expect_descent<lw::Adam>("max_exp_avg_sq", {.beta1 = 0.8, .amsgrad = true});
  expect_descent<lw::AdamW>("exp_avg", {.weight_decay = 0.1});
  expect_descent<lw::FusedAdam>("exp_avg_sq", {.bias_correction = false, .adam_w_mode = false});
  expect_descent<lw::SGD>("momentum_buffer", {.momentum = 0.9, .nesterov = true});
  expect_descent<lw::ASGD>("ax", {.lambd = 0.1, .t0 = 1});
  expect_descent<lw::Adagrad>("sum", {.lr_decay = 0.1, .initial_accumulator_value = 1});
  expect_descent<lw::RMSprop>("grad_avg", {.alpha = 0.9, .centered = true});
  expect_descent<lw::Adadelta>("acc_delta", {.rho = 0.8, .eps = 0.1});
  expect_descent<lw::Rprop>("step_size", {.eta_minus = 0.4, .step_size_max = 1});
  expect_descent<lw::Adamax>("exp_inf", {.beta2 = 0.9});
  expect_descent<lw::NAdam>("exp_avg", {.momentum_decay = 0.1, .decoupled_weight_decay = true});
  expect_descent<lw::RAdam>("exp_avg", {.eps = 0.1});
  expect_descent<lw::Lion>("exp_avg", {.beta1 = 0.5});
  expect_descent<lw::LAMB>("exp_avg", {.adapt = true});

  const lw::Tensor half = lw::cast(tensor({1}), lw::DType::Float16);
  lw::AdamW mixed({half}, {}, {.state_dtype = lw::DType::Float32, .master_weights = true});
  mixed.step(std::vector{half});
  EXPECT_LT(read(mixed.state("master").at(0))[0], 1);
  EXPECT_EQ(lw::adam_rule().scalar_states, lw::adamw_rule().scalar_states);
}

const lw::Rule& own_rule() {
  static const lw::Rule rule{
      lw::kernel("own", {"params", "grads", "velocity", "spare"}, {"count", "lr"},
                 [](auto p, auto g, auto velocity, auto spare, auto count, auto lr) {
                   return std::tuple(p - lr * (velocity + g), velocity + g, spare, count + 1);
                 }),
      1};
  return rule;
}

struct OwnOptions {
  double lr = 0.5;
  lw::Recipe recipe() const {
    return {&own_rule(), {lr}, {.unused = {"spare"}, .values = {{"velocity", 2}}}};
  }
};

TEST(Released, ARuleOfOnesOwn) {
  const std::vector<lw::Tensor> params{tensor({10})}, grads{tensor({4})};
  lw::OptimizerOf<OwnOptions> optimizer(params);
  optimizer.step(grads);
  EXPECT_EQ((Floats{read(params[0])[0], read(optimizer.state("count")[0])[0]}), (Floats{7, 1}));

  struct Subclass : lw::Optimizer {
    explicit Subclass(std::vector<lw::Tensor> params)
        : Optimizer(own_rule(), std::move(params), std::vector<std::string>{"spare"}) {}
    std::vector<lw::Argument> hyperparameters() const override { return {0.25}; }
  };
  Subclass(params).step(grads);
  EXPECT_EQ(read(params[0]), Floats{6});

  const auto first_pass = [](auto p, auto g, auto /*lr*/) { return std::tuple(p, g); };
  const auto finish = [](auto p, auto g, auto lr, auto norm) { return p - lr * g / norm; };
  lw::FusedStep step({.kernel = lw::kernel("unit", {"params", "grads"}, {"lr"}, first_pass),
                      .scalar_states = 0,
                      .norms = 1,
                      .finish = lw::spread<4>(finish)});
  const lw::Tensor scale = tensor({2}), norm = zero(), skipped = zero();
  const lw::Argument arguments[] = {params, grads, 0.5};
  step(arguments, {.max_grad_norm = 100,
                   .scale = scale,
                   .grad_norm = norm,
                   .skipped = skipped,
                   .precision = lw::Precision{},
                   .precision_state = lw::PrecisionState{.master = {}, .step = {}},
                   .shards = lw::Shards{.all_reduce = {}, .weights = {}, .offsets = {}}});
  EXPECT_EQ((Floats{read(params[0])[0], read(norm)[0]}), (Floats{5.5, 2}));
}

TEST(Released, TheVerifier) {
  namespace verify = lw::verify;
  static_assert(verify::Function{8} == verify::Function::Hardswish && verify::kFunctionCount >= 19);
  const verify::Cast cast{lw::DType::Float8E5M2, lw::DType::Int8, lw::Rounding::Up, true};
  const verify::Sweep sweep = verify::cast_sweep(cast, [&](const verify::Batch& batch) {
    verify::oracle::cast_array(cast, batch.x, batch.results, batch.count);
  });
  const verify::Report report = verify::run(sweep, {.threads = 1});
  EXPECT_TRUE(report.passed() && report.checked() == 256);
  EXPECT_NE(verify::to_json({&report, 1}).find(verify::name(cast)), std::string::npos);
  const verify::Element three = verify::element_of(3, lw::DType::Float16);
  EXPECT_EQ(verify::oracle::evaluate({verify::Function::Hardswish}, three).exact, 3);
  EXPECT_TRUE(verify::stored_digest(verify::digest_cases().front()));

  const verify::Selection selection{"hardswish/bfloat16"};
  const std::vector<verify::Report> reports = verify::run_cases(selection, verify::quick());
  EXPECT_EQ(reports.size(), verify::case_names(selection).size());
  EXPECT_TRUE(reports.at(0).passed()) << verify::to_table(reports);
}

}  // namespace
