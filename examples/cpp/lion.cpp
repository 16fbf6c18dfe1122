// A new optimizer: Lion, which steps by the sign of a running mean of the gradients.
#include <lanewise/lanewise.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <tuple>

namespace lw = lanewise;

int main() {
  const lw::Kernel lion =
      lw::kernel("lion", {"p", "g", "m"}, {"lr", "beta1", "beta2"},
                 [](auto p, auto g, auto m, auto lr, auto beta1, auto beta2) {
                   return std::tuple(p - lr * sign(lerp(g, m, beta1)), lerp(g, m, beta2));
                 });

  const std::array<float, 2> goal{3, -1};
  std::array<float, 2> point{};
  std::array<float, 2> gradient{};
  const lw::Tensor p(point.data(), lw::DType::Float32, {2});
  const lw::Tensor g(gradient.data(), lw::DType::Float32, {2});
  const lw::Tensor m = lw::Tensor::zeros({2}, lw::DType::Float32);

  constexpr int kSteps = 2000;
  for (int step = 0; step < kSteps; ++step) {
    gradient = {point[0] - goal[0], point[1] - goal[1]};
    const double lr = 0.01 * std::pow(1 - static_cast<double>(step) / kSteps, 2);
    lion(std::array<lw::Argument, 6>{p, g, m, lr, 0.9, 0.99}, std::array<lw::Tensors, 2>{p, m});
  }

  std::printf("reached (%.3f, %.3f)\n", point[0], point[1]);
  return std::hypot(point[0] - goal[0], point[1] - goal[1]) < 0.01F ? 0 : 1;
}
