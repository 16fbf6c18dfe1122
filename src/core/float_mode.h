// Results must not depend on the caller's rounding mode, flushing or unmasked exceptions.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace lanewise {

/// Gives this thread IEEE's default mode until the end of the scope.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(get()) {
    if (differs()) set(kDefault);
  }
  ~DefaultFloatMode() {
    if (differs()) set(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefault = 0x1F80;
  static constexpr uint64_t kStatusBits = 0x3F;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0;
  static constexpr uint64_t kStatusBits = 0;
  static uint64_t get() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "lanewise runs on x86-64 and AArch64"
#endif

  bool differs() const { return (saved_ & ~kStatusBits) != kDefault; }

  uint64_t saved_;
};

}  // namespace lanewise
