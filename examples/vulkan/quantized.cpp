// A layer of an inference runtime, on the runtime's own device, buffer and command buffer:
// an int8 gelu, then a residual sum that is quantized again. It is recorded once and replayed.
#include <lanewise/lanewise.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "application.h"

namespace lw = lanewise;

int main() {
  constexpr int64_t kCount = 256;
  Application application;
  const Application::Buffer arena = application.make_buffer(3 * kCount);

  const lw::vulkan::AdoptedDevice device(application.info);
  const auto codes = [&](VkDeviceSize offset) {
    return lw::vulkan::tensor(device, {arena.handle, offset}, lw::DType::Int8, {kCount});
  };
  const lw::Quantized x(codes(0), 0.05, 0);
  const lw::Quantized hidden(codes(kCount), 0.03, -100);
  const lw::Quantized y(codes(2 * kCount), 0.1, -30);

  const lw::Kernel add = lw::kernel("add", {"a", "b"}, [](auto a, auto b) { return a + b; });
  const auto layer = [&](lw::Stream stream) {
    lw::gelu(x, "none", {.out = hidden, .stream = stream});
    lw::run(add, std::array<lw::Operand, 2>{x, hidden}, std::array<lw::Operand, 1>{y},
            {.stream = stream});
  };
  layer(lw::vulkan::compile_only());  // while the model loads

  const VkCommandBuffer commands = application.begin();
  const lw::vulkan::Recording recording(device, commands);
  layer(recording);
  Application::end(commands);

  auto* const bytes = static_cast<int8_t*>(arena.data);
  double worst = 0;
  for (int frame = 0; frame < 3; ++frame) {
    for (int i = 0; i < kCount; ++i) bytes[i] = static_cast<int8_t>(i + 100 * frame);
    application.run(commands);
    for (int i = 0; i < kCount; ++i) {
      const double input = 0.05 * bytes[i];
      const double exact = input + input * std::erfc(-input / std::sqrt(2)) / 2;
      worst = std::max(worst, std::abs(0.1 * (bytes[2 * kCount + i] + 30) - exact));
    }
  }
  std::printf("The largest error is %.3f; two roundings allow 0.065.\n", worst);
  return worst <= 0.065 ? 0 : 1;
}
