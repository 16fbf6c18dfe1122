// 8-bit state from C++. The format itself is held to a model in tests/python/test_state_bits.py.
#include <cmath>

#include "every_device.h"

namespace {

using Bytes = std::vector<int>;

class StateBits : public OnDevice {
 protected:
  static Bytes bytes(const lw::Tensor& tensor) {
    const Floats values = read(lw::cast(tensor, lw::DType::Float32));
    return {values.begin(), values.end()};
  }
  static lw::Tensor waves(const lw::Shape& shape, int phase) {
    Floats values(lw::Tensor::empty(shape, lw::DType::Bool).size());
    for (int i = 0; float& value : values) value = std::sin(static_cast<float>(i++ * 7 + phase));
    return put(values, shape);
  }
};

TEST_P(StateBits, ExactValuesGetTheirCodesAndVectorsNone) {
  lw::AdamW optimizer({put(Floats(6), {1, 2, 3}), put({0})}, {.beta1 = 0.5, .beta2 = 0.75},
                      {.state_bits = 8});
  optimizer.step(List{put({896, -2, 0, 4, 3, 1}, {1, 2, 3}), put({2})});
  // Both the average and the root are half the gradient, under a scale of 1.
  EXPECT_EQ(bytes(optimizer.state("exp_avg_codes")[0]), (Bytes{0x7E, 0xB8, 0, 0x40, 0x3C, 0x30}));
  EXPECT_EQ(bytes(optimizer.state("exp_avg_sq_codes")[0]),
            (Bytes{0xFC, 0x70, 0, 0x80, 0x78, 0x60}));
  EXPECT_EQ(bytes(optimizer.state("exp_avg_scales")[0]), Bytes{127});
  EXPECT_EQ(bytes(optimizer.state("exp_avg_sq_scales")[0]), Bytes{127});
  EXPECT_FALSE(optimizer.state("exp_avg")[0].view().present());
  EXPECT_FALSE(optimizer.state("exp_avg_codes")[1].view().present());
  EXPECT_EQ(read(optimizer.state("exp_avg")[1]), Floats{1});
}

TEST_P(StateBits, AResumedRunEqualsAnUnbrokenOne) {
  const lw::Shape shape{3, 4097};
  lw::Lion unbroken({waves(shape, 0)}, {.lr = 0.1}, {.state_bits = 8});
  lw::Lion resumed({waves(shape, 1)}, {.lr = 0.1}, {.state_bits = 8});
  const lw::Kernel copy = lw::kernel("copy", {"to", "from"},
                                     [](lw::Value to, lw::Value from) { lw::assign(to, from); });
  for (int step = 0; step < 6; ++step) {
    if (step == 3) {
      copy({resumed.params(), unbroken.params()});
      for (const char* name : {"exp_avg_codes", "exp_avg_scales", "step"})
        copy({resumed.state(name), unbroken.state(name)});
    }
    unbroken.step(waves(shape, step));
    if (step >= 3) resumed.step(waves(shape, step));
  }
  EXPECT_EQ(read(resumed.params()[0]), read(unbroken.params()[0]));
  EXPECT_EQ(bytes(resumed.state("exp_avg_codes")[0]), bytes(unbroken.state("exp_avg_codes")[0]));
}

struct PrimedOptions {
  static lw::Recipe recipe() {
    static const lw::Rule rule{.kernel = lw::kernel("primed", {"params", "grads", "mean"},
                                                    [](lw::Value p, lw::Value g, lw::Value mean) {
                                                      return std::tuple(p - mean, mean + g);
                                                    }),
                               .state = {{"mean", lw::Rule::State::Kind::Average, 3.0}}};
    return {&rule, {}};
  }
};

TEST_P(StateBits, AUsersAverageStartsAtItsFirstValue) {
  lw::OptimizerOf<PrimedOptions> optimizer({put(Floats(80), {2, 40})}, {}, {.state_bits = 8});
  optimizer.step(put(Floats(80, 1), {2, 40}));
  optimizer.step(put(Floats(80, 1), {2, 40}));
  EXPECT_EQ(read(optimizer.params()[0]), Floats(80, -7));
  EXPECT_EQ(optimizer.state("mean_scales")[0].shape(), (lw::Shape{2, 2}));
}

TEST_P(StateBits, WhatCannotBeCodedIsRefused) {
  const lw::Tensor param = put(Floats(24, 1), {2, 3, 4});
  EXPECT_EQ(refusal([&] { lw::AdamW({param}, {}, {.state_bits = 4}); }),
            "adamw: state_bits is 4, but the only choice is 8");
  EXPECT_NE(refusal([&] { lw::SGD({param}, {}, {.state_bits = 8}); }).find("nothing to code"),
            std::string::npos);
  lw::AdamW optimizer({param}, {}, {.state_bits = 8});
  EXPECT_EQ(refusal([&] {
              optimizer.step(waves({2, 4, 3}, 0));
            }),
            "adamw: grads[0] has shape (2, 4, 3), but params[0] has shape (2, 3, 4)");
  EXPECT_EQ(refusal([&] {
              optimizer.step(waves({24}, 0).as_strided({2, 3, 4}, {12, 1, 3}));
            }),
            "adamw: grads[0] has shape (2, 3, 4) and strides (12, 1, 3), but 8-bit state needs the "
            "axes after the first in row-major order");
  EXPECT_EQ(read(param), Floats(24, 1));
}

ON_EVERY_DEVICE(StateBits);

}  // namespace
