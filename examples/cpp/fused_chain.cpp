// A bias, gelu, a mask and an fp8 cast with its running maximum, in one pass.
#include <lanewise/lanewise.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <numbers>

namespace lw = lanewise;

int main() {
  const lw::Kernel to_fp8 =
      lw::kernel("to_fp8", {"x", "bias", "keep"}, {"scale", "largest"},
                 [](auto x, auto bias, auto keep, auto scale, auto largest) {
                   const auto y = where(keep, gelu(x + bias), 0);
                   assign(largest, max(largest, amax(abs(y))));
                   return cast(y * scale, lw::DType::Float8E4M3FN, {}, /*saturate=*/true);
                 });

  constexpr int kRows = 3;
  constexpr int kColumns = 4;
  constexpr double kScale = 64;
  const std::array<float, 12> x{-3, -1, 0, 1, 50, 60, 70, 80, -0.5, 0.25, 2, 9};
  const std::array<float, kColumns> bias{0.5, -0.5, 0.25, 0};
  const std::array<bool, kRows> keep{true, false, true};
  float largest = 1;

  const lw::Tensor codes = to_fp8({lw::Tensor(x.data(), lw::DType::Float32, {kRows, kColumns}),
                                   lw::Tensor(bias.data(), lw::DType::Float32, {kColumns}),
                                   lw::Tensor(keep.data(), lw::DType::Bool, {kRows, 1}), kScale,
                                   lw::Tensor(&largest, lw::DType::Float32, {})});

  const lw::Tensor decoded = lw::cast(codes, lw::DType::Float32);
  bool right = largest == 9;
  for (size_t i = 0; i < x.size(); ++i) {
    const double z = x[i] + bias[i % kColumns];
    const double y = keep[i / kColumns] ? z * std::erfc(-z / std::numbers::sqrt2) / 2 : 0;
    const double expected = std::min(y * kScale, 448.0);
    const double error = static_cast<const float*>(decoded.data())[i] - expected;
    right &= std::abs(error) <= std::abs(expected) / 16;  // three bits of fraction
  }
  std::printf("largest so far %g\n", largest);
  return right ? 0 : 1;
}
