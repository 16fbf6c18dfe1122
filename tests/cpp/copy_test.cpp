// Tensor::to and copy_to. tests/python/test_tensors.py tries more layouts and dtypes.
#include <numeric>
#include <utility>

#include "every_device.h"

namespace {

class Copies : public OnDevice {
 protected:
  static lw::Tensor count_to(int64_t count) {
    Floats values(count);
    std::iota(values.begin(), values.end(), 0.0F);
    return put(values);
  }
};
ON_EVERY_DEVICE(Copies);

TEST_P(Copies, ASliceTakesOnlyItsOwnRoom) {
  const lw::Tensor slice = count_to(4000).as_strided({2, 3}, {1, 1000}, 5);
  if (GetParam().is_host()) {
    EXPECT_EQ(slice.to(lw::Device()).data(), slice.data());
    return;
  }
  const lw::Tensor copy = slice.to(lw::Device());
  EXPECT_EQ(copy.strides(), (lw::Shape{1, 2}));
  EXPECT_EQ(read(copy), (Floats{5, 6, 1005, 1006, 2005, 2006}));
  EXPECT_THROW(copy.as_strided({7}, {1}), lw::ValueError);
}

TEST_P(Copies, GoIntoASliceOnAnyDeviceAndLeaveItsGaps) {
  const lw::Tensor from = count_to(9).as_strided({2, 2}, {-6, 2}, 6);
  for (const lw::Device device : lw::devices()) {
    const lw::Tensor whole = put(Floats(8, -1)).to(device);
    from.copy_to(whole.as_strided({2, 2}, {1, 4}, 1));
    EXPECT_EQ(read(whole), (Floats{-1, 6, 0, -1, -1, 8, 2, -1})) << device.str();
  }
}

TEST_P(Copies, RefuseABadDestinationAndWriteNothing) {
  Floats host{7, 7, 7, 7};
  const lw::Tensor x = count_to(4);
  const auto into = [&](const lw::Tensor& out) { return refusal([&] { x.copy_to(out); }); };
  constexpr lw::DType kFloat = lw::DType::Float32;
  EXPECT_EQ(into({}), "copy_to: out is missing, but must be a tensor");
  EXPECT_EQ(into({static_cast<void*>(nullptr), kFloat, {4}}), "copy_to: out has no memory");
  if (!x.device().is_host()) {
    const lw::Tensor hollow(static_cast<void*>(nullptr), kFloat, {4});
    EXPECT_EQ(refusal([&] { hollow.to(x.device()); }), "to: x has no memory");
  }
  EXPECT_EQ(into({host.data(), kFloat, {1, 4}}),
            "copy_to: out has shape (1, 4), but x has shape (4,)");
  EXPECT_EQ(into({host.data(), lw::DType::Int32, {4}}),
            "copy_to: out has dtype int32, but x has dtype float32; use cast");
  EXPECT_EQ(into({std::as_const(host).data(), kFloat, {4}}), "copy_to: out is read-only");
  EXPECT_EQ(into({host.data(), kFloat, {4}, {0}}),
            "copy_to: out overlaps itself: shape (4,), strides (0,)");
  EXPECT_EQ(into(x.as_strided({4}, {-1}, 3)), "copy_to: out overlaps x, and is written");
  EXPECT_EQ(host, Floats(4, 7));
  EXPECT_EQ(read(x), (Floats{0, 1, 2, 3}));
}

}  // namespace
