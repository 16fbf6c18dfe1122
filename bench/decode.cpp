// The layers at the sizes of decoding, from C++ on one thread, beside plain loops.
//
// The loops are what a runtime's author would write. Build this with -O3 -march=native.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <vector>

#include "lanewise/lanewise.h"

namespace {

namespace lw = lanewise;

/// One row of each operand.
struct Row {
  const float* x;
  const float* up;
  const float* weight;
  const float* bias;
  float* __restrict y;
  int width;
};

void rms_norm(const Row& row) {
  float sum = 0;
  for (int i = 0; i < row.width; ++i) sum += row.x[i] * row.x[i];
  const float scale = 1 / std::sqrt(sum / static_cast<float>(row.width) + 1e-6F);
  for (int i = 0; i < row.width; ++i) row.y[i] = row.x[i] * scale * row.weight[i];
}

void layer_norm(const Row& row) {
  float sum = 0;
  for (int i = 0; i < row.width; ++i) sum += row.x[i];
  const float mean = sum / static_cast<float>(row.width);
  sum = 0;
  for (int i = 0; i < row.width; ++i) sum += (row.x[i] - mean) * (row.x[i] - mean);
  const float scale = 1 / std::sqrt(sum / static_cast<float>(row.width) + 1e-5F);
  for (int i = 0; i < row.width; ++i)
    row.y[i] = (row.x[i] - mean) * scale * row.weight[i] + row.bias[i];
}

void softmax(const Row& row) {
  const float peak = *std::max_element(row.x, row.x + row.width);
  float sum = 0;
  for (int i = 0; i < row.width; ++i) sum += row.y[i] = std::exp(row.x[i] - peak);
  for (int i = 0; i < row.width; ++i) row.y[i] /= sum;
}

void swiglu(const Row& row) {
  for (int i = 0; i < row.width; ++i) row.y[i] = row.x[i] / (1 + std::exp(-row.x[i])) * row.up[i];
}

/// The weight and the bias stand for the tables.
void rope(const Row& row) {
  const int half = row.width / 2;
  for (int i = 0; i < half; ++i)
    row.y[i] = row.x[i] * row.weight[i] - row.x[i + half] * row.bias[i];
  for (int i = half; i < row.width; ++i)
    row.y[i] = row.x[i] * row.weight[i] + row.x[i - half] * row.bias[i];
}

float* data_of(const lw::Tensor& tensor) { return static_cast<float*>(tensor.data()); }

lw::Tensor random_tensor(const lw::Shape& shape) {
  static std::mt19937 generator(std::random_device{}());
  lw::Tensor tensor = lw::Tensor::empty(shape, lw::DType::Float32);
  std::generate_n(data_of(tensor), tensor.size(),
                  [] { return std::normal_distribution<float>()(generator); });
  return tensor;
}

/// The least of many short runs, since anything else that the machine does can only add to one.
double microseconds(const std::function<void()>& call) {
  using Clock = std::chrono::steady_clock;
  constexpr int kCalls = 100;
  std::vector<double> times(200);
  for (double& time : times) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kCalls; ++i) call();
    time = std::chrono::duration<double, std::micro>(Clock::now() - start).count() / kCalls;
  }
  return std::ranges::min(times);
}

void compare(int64_t rows, int width) {
  const lw::Tensor x = random_tensor({rows, width});
  const lw::Tensor up = random_tensor({rows, width});
  const lw::Tensor y = random_tensor({rows, width});
  const lw::Tensor weight = random_tensor({width});
  const lw::Tensor bias = random_tensor({width});
  const auto report = [&](const char* name, void (*loop)(const Row&), const auto& call) {
    const double ours = microseconds(call);
    const double plain = microseconds([&] {
      for (int64_t at = 0; at < rows * width; at += width) {
        loop({data_of(x) + at, data_of(up) + at, data_of(weight), data_of(bias), data_of(y) + at,
              width});
      }
    });
    std::printf("| %s, %d x %d | %.2f | %.2f | %.2f |\n", name, static_cast<int>(rows), width, ours,
                plain, ours / plain);
  };
  report("rms_norm", rms_norm, [&] { lw::rms_norm(x, weight, 1e-6, {}, {.out = y}); });
  report("layer_norm", layer_norm, [&] { lw::layer_norm(x, weight, bias, 1e-5, {.out = y}); });
  report("softmax", softmax, [&] { lw::softmax(x, {.out = y}); });
  report("swiglu", swiglu, [&] { lw::swiglu(x, up, {.out = y}); });
  report("rope", rope, [&] { lw::rope(x, weight, bias, false, {.out = y}); });
}

}  // namespace

int main() {
  lw::set_num_threads(1);
  std::puts("| float32 | lanewise, µs | A plain loop, µs | Times as long |\n|---|---|---|---|");
  compare(1, 4096);
  compare(32, 128);
}
