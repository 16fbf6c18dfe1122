// The choice of SIMD target.
#include "backends/cpu/highway.h"

#include <hwy/detect_targets.h>

#include <atomic>

#include "core/text.h"
#include "lanewise/device.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

using cpu::Target;

constexpr std::array<std::string_view, cpu::kTargetCount> kNames{"avx512", "avx2", "neon",
                                                                 "portable"};

/// Highway's targets that this CPU and its operating system support.
int64_t supported_targets() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return (avx2 ? HWY_AVX2 : 0) | (avx512 ? HWY_AVX3 : 0);
#else
  return HWY_NEON;
#endif
}

std::vector<Target> runnable_targets() {
  const int64_t runnable = supported_targets() & HWY_TARGETS;
  std::vector<Target> targets;
  if ((runnable & HWY_AVX3) != 0) targets.push_back(Target::Avx512);
  if ((runnable & HWY_AVX2) != 0) targets.push_back(Target::Avx2);
  if ((runnable & HWY_NEON) != 0) targets.push_back(Target::Neon);
  targets.push_back(Target::Portable);
  return targets;
}

std::atomic<Target>& chosen_target() {
  static std::atomic<Target> target = runnable_targets().front();
  return target;
}

}  // namespace

Target cpu::current_target() { return chosen_target().load(std::memory_order_relaxed); }

std::vector<std::string> simd_targets() {
  std::vector<std::string> names;
  for (const Target target : runnable_targets())
    names.emplace_back(kNames[static_cast<int>(target)]);
  return names;
}

std::string get_simd_target() {
  return std::string(kNames[static_cast<int>(cpu::current_target())]);
}

void set_simd_target(std::string_view name) {
  for (const Target target : runnable_targets()) {
    if (kNames[static_cast<int>(target)] == name) return chosen_target().store(target);
  }
  throw ValueError(
      text("set_simd_target: name is '", name, "', but this CPU has ", join(simd_targets())));
}

}  // namespace lanewise
