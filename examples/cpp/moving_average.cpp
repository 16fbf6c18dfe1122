// A moving average of weights: one launch for all of them.
#include <lanewise/lanewise.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <vector>

namespace lw = lanewise;

int main() {
  const lw::Kernel update_average =
      lw::kernel("update_average", {"average", "weight"}, {"decay"},
                 [](auto average, auto weight, auto decay) {
                   require((decay >= 0) & (decay <= 1), decay, "must be in [0, 1]");
                   assign(average, lerp(weight, average, decay));
                 });

  const std::array<float, 6> matrix{1, 2, 3, 4, 5, 6};
  const std::array<float, 2> bias{-1, -2};
  const std::vector<lw::Tensor> weights{{matrix.data(), lw::DType::Float32, {2, 3}},
                                        {bias.data(), lw::DType::Float32, {2}}};
  const std::vector<lw::Tensor> averages{lw::Tensor::zeros({2, 3}, lw::DType::Float32),
                                         lw::Tensor::zeros({2}, lw::DType::Float32)};

  constexpr int kSteps = 10;
  constexpr double kDecay = 0.9;
  for (int step = 0; step < kSteps; ++step) update_average({averages, weights, kDecay});

  const double covered = 1 - std::pow(kDecay, kSteps);
  bool right = true;
  for (size_t k = 0; k < weights.size(); ++k) {
    const auto* const weight = static_cast<const float*>(weights[k].data());
    const auto* const average = static_cast<const float*>(averages[k].data());
    for (int64_t i = 0; i < weights[k].size(); ++i) {
      right &= std::abs(average[i] / weight[i] - covered) < 1e-6;
    }
  }
  std::printf("the averages have come %.1f%% of the way\n", 100 * covered);
  return right ? 0 : 1;
}
