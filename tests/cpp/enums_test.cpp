// An enumerator that is out of range, as a model's file may hold one, is refused at every entry.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "lanewise/lanewise.h"
#include "lanewise/verify.h"

namespace lanewise {
namespace {

constexpr DType kBadType{kDTypeCount};
constexpr Rounding kBadRounding{kRoundingCount};

void expect_refused(const std::function<void()>& call, const std::string& opening, int line) {
  try {
    call();
    ADD_FAILURE() << "line " << line << " was accepted";
  } catch (const std::invalid_argument& error) {
    const std::string message = error.what();
    EXPECT_TRUE(message.starts_with(opening)) << "line " << line << ": " << message;
  }
}
#define EXPECT_REFUSED(opening, ...) expect_refused([&] { (void)(__VA_ARGS__); }, opening, __LINE__)

TEST(Enums, Tables) {
  EXPECT_REFUSED("dtype is 255, but must be from 0 to ", name(DType{255}));
  EXPECT_REFUSED("dtype is ", size_of(kBadType));
  EXPECT_REFUSED("dtype is ", is_float(kBadType));
  EXPECT_REFUSED("rounding is 9, but must be from 0 to 4", name(Rounding{9}));
}

TEST(Enums, ABackEndThatDoesNotExist) {
  for (const uint8_t backend : {7, 200}) {
    Device device;
    device.backend = backend;
    EXPECT_REFUSED("a device's backend is ", device.str());
    EXPECT_REFUSED("a device's backend is ", device.dlpack_type());
    EXPECT_REFUSED("a device's backend is ", Tensor::empty({1}, DType::Int8, device));
  }
}

TEST(Enums, CallsOnTensors) {
  float memory = 1;
  const Tensor x(&memory, DType::Float32, {1});
  EXPECT_REFUSED("tensor: dtype is ", Tensor(&memory, kBadType, {1}));
  EXPECT_REFUSED("tensor: dtype is ", Tensor::zeros({1}, kBadType));
  EXPECT_REFUSED("cast: dtype is ", cast(x, kBadType));
  EXPECT_REFUSED("cast: rounding is 5", cast(x, DType::Int8, kBadRounding, false, 0, {.out = x}));
  EXPECT_REFUSED("bitcast: dtype is ", bitcast(x, kBadType));
  EXPECT_REFUSED("quantize: dtype is ", quantize(x, 1, 0, kBadType));
  EXPECT_REFUSED("Quantized: dtype is ", Quantization(1, 0, kBadType));

  View view = x.view();
  view.dtype = kBadType;
  const auto fetch = [](const void* list, size_t) { return *static_cast<const View*>(list); };
  EXPECT_REFUSED("relu: x[0] has a dtype that is ", relu(Tensors(&view, fetch, 1, true)));
  Scalar number(0.5);
  number.dtype = kBadType;
  EXPECT_REFUSED("clamp_: max has a dtype that is ", clamp_(x, 0, number));
  number = Scalar(0.5);
  number.form = Scalar::Form{4};
  EXPECT_REFUSED("clamp_: max has a form that is 4", clamp_(x, 0, number));

  const auto step = [&](const Precision& precision) {
    SGD({x}, {.momentum = 0.5}, precision).step(std::vector<Tensor>{sigmoid(x)});
  };
  EXPECT_REFUSED("sgd: rounding is 5", step({.rounding = kBadRounding}));
  EXPECT_REFUSED("sgd: state_dtype is ", step({.state_dtype = kBadType}));
  EXPECT_EQ(memory, 1);
}

TEST(Enums, CallsInAKernel) {
  const auto run = [](Value (*body)(Value)) {
    kernel("own", {"x"}, body)({Tensor::zeros({1}, DType::Float32)});
  };
  EXPECT_REFUSED("own: cast's dtype is ", run([](Value x) { return cast(x, kBadType); }));
  EXPECT_REFUSED("own: cast's rounding is 5",
                 run([](Value x) { return cast(x, DType::Int8, kBadRounding); }));
  EXPECT_REFUSED("own: bitcast's dtype is ", run([](Value x) { return bitcast(x, kBadType); }));
  EXPECT_REFUSED("own: quantize's dtype is ",
                 run([](Value x) { return quantize(x, 1, 0, kBadType); }));
  EXPECT_REFUSED("own: over is 2", run([](Value x) { return sum(x, Over{2}); }));
  EXPECT_REFUSED("own: over is 2", run([](Value x) { return amax(x, Over{2}); }));
}

TEST(Enums, TheVerifier) {
  using namespace verify;
  const Cast good{DType::Int32, DType::Int64};
  for (const Cast& bad : {Cast{kBadType, good.to}, Cast{good.from, kBadType},
                          Cast{good.from, good.to, kBadRounding}}) {
    EXPECT_REFUSED("", oracle::cast(bad, 0));
    EXPECT_REFUSED("", cast_sweep(bad, {}));
    EXPECT_REFUSED("", stored_digest(bad));
    EXPECT_REFUSED("", compute_digests({&bad, 1}, {.count = 1}));
  }
  EXPECT_REFUSED("dtype is ", verify::value_of(Element{kBadType}));
  EXPECT_REFUSED("element_of: rounding is 5", element_of(1, DType::Int8, kBadRounding));
  EXPECT_REFUSED("cast_sweep: index is 2", cast_sweep(good, {}, NoiseIndex{2}));

  const verify::Function unknown{kFunctionCount};
  EXPECT_REFUSED("function is ", name(unknown));
  EXPECT_REFUSED("function is ", documented_bound(unknown, DType::Float32));
  EXPECT_REFUSED("function is ", oracle::evaluate({unknown}, element_of(NAN, DType::Float32)));
  EXPECT_REFUSED("function is ", float32_screen({unknown}));

  Sweep sweep = cast_sweep({DType::Int8, DType::Int8}, [](const Batch&) {});
  sweep.validator = [](auto...) { return Verdict{true, Metric{kMetricCount}}; };
  EXPECT_REFUSED("metric is 4", verify::run(sweep));
  Report report;
  report.coverage = Coverage{3};
  EXPECT_REFUSED("coverage is 3", to_table({&report, 1}));
  EXPECT_REFUSED("coverage is 3", to_json({&report, 1}));
}

}  // namespace
}  // namespace lanewise
