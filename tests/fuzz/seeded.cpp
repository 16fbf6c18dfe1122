// Runs the fuzz target on random bytes, where there is no libFuzzer.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <random>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main() {
  std::mt19937 random(0);
  std::array<uint8_t, 256> bytes{};
  for (int input = 0; input < 20000; ++input) {
    std::ranges::generate(bytes, [&] { return static_cast<uint8_t>(random()); });
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
  }
}
