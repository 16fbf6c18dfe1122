// Decodes with the layer of decoder.h on the CPU. ../vulkan/decode.cpp runs the same layer.
#include "decoder_check.h"

int main() {
  const Decoder layer(
      [](const lw::Shape& shape, lw::DType dtype) { return lw::Tensor::empty(shape, dtype); });
  return check(layer, kContext, [&](int64_t position) { layer.step(position); }) ? 0 : 1;
}
