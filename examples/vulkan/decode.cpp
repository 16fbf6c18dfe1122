// Decodes with the layer of ../cpp/decoder.h on a runtime's own device, buffers and command
// buffers.
#include "../cpp/decoder_check.h"
#include "application.h"

int main() {
  Application application;
  const lw::vulkan::AdoptedDevice device(application.info);
  const Decoder layer([&](const lw::Shape& shape, lw::DType dtype) {
    int64_t bytes = lw::size_of(dtype);
    for (const int64_t size : shape) bytes *= size;
    return lw::vulkan::tensor(device, {application.make_buffer(bytes).handle}, dtype, shape);
  });

  // Each token has another length, so each has its own recording.
  const auto step = [&](int64_t position) {
    const VkCommandBuffer commands = application.begin();
    const lw::vulkan::Recording recording(device, commands);
    layer.step(position, recording);
    Application::end(commands);
    application.run(commands);
  };
  return check(layer, 6, step) ? 0 : 1;
}
