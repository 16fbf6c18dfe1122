// What the tests that run on every device share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "lanewise/lanewise.h"

namespace lw = lanewise;
using Floats = std::vector<float>;
using List = std::vector<lw::Tensor>;

class OnDevice : public testing::TestWithParam<lw::Device> {
 public:
  /// Such as "metal_0", for --gtest_filter.
  static std::string name_of(const testing::TestParamInfo<lw::Device>& test) {
    std::string name = test.param.str();
    std::ranges::replace(name, ':', '_');
    return name;
  }

 protected:
  static lw::Tensor put(const Floats& values, const lw::Shape& shape) {
    const lw::Tensor host = lw::Tensor::empty(shape, lw::DType::Float32);
    std::ranges::copy(values, static_cast<float*>(host.data()));
    return host.to(GetParam());
  }
  static lw::Tensor put(const Floats& values) { return put(values, {std::ssize(values)}); }

  /// In the order of memory.
  static Floats read(const lw::Tensor& tensor) {
    const lw::Tensor host = tensor.to(lw::Device());
    const auto* first = static_cast<const float*>(host.data());
    return {first, first + host.size()};
  }
};

#define ON_EVERY_DEVICE(Suite) \
  INSTANTIATE_TEST_SUITE_P(EveryDevice, Suite, testing::ValuesIn(lw::devices()), OnDevice::name_of)

template <class Call>
std::string refusal(Call call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "not refused";
}
