// Fits a line with the mixed-precision step: check, unscale, clip and AdamW in one call.
#include <lanewise/lanewise.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <vector>

namespace lw = lanewise;

int main() {
  std::array<float, 2> line{};  // slope and intercept
  std::array<float, 2> gradient{};
  const std::vector<lw::Tensor> params{{line.data(), lw::DType::Float32, {2}}};
  const std::vector<lw::Tensor> grads{{gradient.data(), lw::DType::Float32, {2}}};

  lw::AdamW optimizer(params, {.lr = 0.05, .weight_decay = 0});
  optimizer.max_grad_norm = 1;
  // Too large on purpose: the first steps overflow, are skipped, and bring the scale down.
  lw::GradScaler scaler(lw::Device(), {.init_scale = 1e38F});

  for (int step = 0; step < 400; ++step) {
    const float scale = *static_cast<const float*>(scaler.scale().data());
    gradient = {};
    for (const float x : {-2.0F, -1.0F, 1.0F, 2.0F}) {
      const float error = line[0] * x + line[1] - (3 * x + 1);
      gradient[0] += scale * error * x;
      gradient[1] += scale * error;
    }
    optimizer.step(grads, scaler);
    scaler.update();
  }

  std::printf("y = %.3f x + %.3f\n", line[0], line[1]);
  return std::abs(line[0] - 3) + std::abs(line[1] - 1) < 0.01F ? 0 : 1;
}
