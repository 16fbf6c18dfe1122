// The test that lets a tile take a shortcut.
#include "backends/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/magnitudes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lanewise::cpu::HWY_NAMESPACE {
namespace {

#include "backends/cpu/simd-inl.h"

template <class Word>
HWY_FLATTEN void all_within(const Step& step, const Register* registers, Packs packs, Ahead ahead) {
  const auto operand = [&](int k) {
    return reinterpret_cast<const Word*>(registers[step.in[k]].data);
  };
  // Doubling the bits drops the sign. Less one, a zero's are then the largest of all.
  const Simd<Word> low = 2 * *operand(1);
  const Simd<Word> high = 2 * *operand(2);
  Simd<Word> least = low;
  Simd<Word> most = high;
  const Word* const end = operand(0) + packs.in_row * kPack;
  for (const Word* next = operand(0); next != end; next += kPack) {
    prefetch(ahead);
    HWY_UNROLL(8)
    for (size_t i = 0; i < kPack; i += Simd<Word>::kLanes) {
      const Simd<Word> bits = load(next + i);
      least = min(least, bits + bits - Word{1});
      most = max(most, bits + bits);
    }
  }
  const bool holds = hn::AllTrue(hn::ScalableTag<Word>(), ((least == low) & (most == high)).raw);
  *reinterpret_cast<uint32_t*>(registers[step.out].data) = holds ? ~0U : 0U;
}

}  // namespace

StepFunction find_magnitude_test(DType type) {
  return size_of(type) == 8 ? all_within<uint64_t> : all_within<uint32_t>;
}

}  // namespace lanewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanewise::cpu {

StepFunction magnitude_test(Target target, DType type) {
  return LANEWISE_ON_TARGET(target, find_magnitude_test)(type);
}

}  // namespace lanewise::cpu
#endif
