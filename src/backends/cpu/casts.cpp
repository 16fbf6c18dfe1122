// The steps for the common casts: src/math's conversion on vectors, with its spec fixed.
#include "backends/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/casts.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lanewise::cpu::HWY_NAMESPACE {
namespace {

// clang-format off
#include "backends/cpu/simd-inl.h"
#include "backends/cpu/odd-inl.h"
#include "math/cast-inl.h"
// clang-format on

template <DType kType>
using Stored = hwy::UnsignedFromSize<size_of(kType)>;

template <CastSpec kSpec>
struct Cast {
  HWY_FLATTEN static Simd<uint32_t> apply(Simd<uint32_t> bits, Simd<uint32_t> noise = 0U) {
    return cast_bits<uint32_t>(bits, kSpec, noise);
  }
};

/// Each of these casts has a step of its own.
template <class Visitor>
constexpr void for_common_casts(Visitor visit) {
  for (int index = 0; index < kDTypeCount; ++index) {
    const auto type = static_cast<DType>(index);
    if (is_narrow(type)) visit({type, compute_type(type), Rounding::NearestEven, false});
    if (is_integer(type) && !is_narrow(type))
      visit({type, DType::BFloat16, Rounding::NearestEven, false});
    if (is_narrow(type) && is_integer(type))
      visit({DType::Int32, type, Rounding::NearestEven, false});
    for (int mode = 0; mode < kRoundingCount && (is_narrow(type) || type == DType::Int32); ++mode) {
      visit({DType::Float32, type, static_cast<Rounding>(mode), false});
      if (is_float(type)) visit({DType::Float32, type, static_cast<Rounding>(mode), true});
    }
  }
}

constexpr auto kCommonCasts = [] {
  constexpr size_t kCount = [] {
    size_t count = 0;
    for_common_casts([&](CastSpec) { ++count; });
    return count;
  }();
  std::array<CastSpec, kHasSimd ? kCount : 0> specs{};
  size_t next = 0;
  if (kHasSimd) for_common_casts([&](CastSpec spec) { specs[next++] = spec; });
  return specs;
}();

template <class To, class From>
void hardware_float16(const Step& step, const Register* registers, Packs packs, Ahead ahead) {
  const auto pack = [](To* out, const From* in) HWY_ATTR {
    const hn::Rebind<From, hn::ScalableTag<float>> from;
    const hn::Rebind<To, hn::ScalableTag<float>> to;
    HWY_UNROLL(4)
    for (size_t i = 0; i < kPack; i += Simd<float>::kLanes) {
      if constexpr (std::is_same_v<To, float>) {
        hn::StoreU(hn::PromoteTo(to, hn::LoadU(from, in + i)), to, out + i);
      } else {
        hn::StoreU(hn::DemoteTo(to, hn::LoadU(from, in + i)), to, out + i);
      }
    }
  };
  for_packs<To, From>(step, registers, packs, ahead, pack, std::index_sequence<0>());
}

/// What detours.cpp spells out as a dozen steps.
template <class Word, bool kIsSigned>
HWY_FLATTEN void integer_to_bfloat16(const Step& step, const Register* registers, Packs packs,
                                     Ahead ahead) {
  using Float = std::conditional_t<sizeof(Word) == 4, float, double>;
  using Integer = std::conditional_t<kIsSigned, std::make_signed_t<Word>, Word>;
  using Narrowing = Cast<CastSpec{DType::Float32, DType::BFloat16, Rounding::NearestEven, false}>;
  const auto pack = [](uint16_t* out, const Word* in) HWY_ATTR HWY_FLATTEN {
    const hn::Rebind<float, hn::ScalableTag<Word>> tag;
    float odd[kPack];
    HWY_UNROLL(16)
    for (size_t i = 0; i < kPack; i += Simd<Word>::kLanes) {
      const auto x = convert<Float>(bit_cast<Integer>(odd_integer<Float>(load(in + i), kIsSigned)));
      if constexpr (sizeof(Word) == 4) {
        hn::StoreU(x.raw, tag, odd + i);
      } else {
        const auto short_enough = bit_cast<double>(odd_float64(bit_cast<Word>(x)));
        hn::StoreU(hn::DemoteTo(tag, short_enough.raw), tag, odd + i);
      }
    }
    HWY_UNROLL(16)
    for (size_t i = 0; i < kPack; i += Simd<float>::kLanes)
      store(Narrowing::apply(bit_cast<uint32_t>(load(odd + i))), out + i);
  };
  for_packs<uint16_t, Word>(step, registers, packs, ahead, pack, std::index_sequence<0>());
}

template <CastSpec kSpec>
constexpr StepFunction step_for() {
  using To = Stored<kSpec.to>;
  using From = Stored<kSpec.from>;
  if constexpr (is_float16_nearest(kSpec)) {
    return kSpec.to == DType::Float16 ? hardware_float16<hwy::float16_t, float>
                                      : hardware_float16<float, hwy::float16_t>;
  } else if constexpr (is_integer(kSpec.from) && kSpec.to == DType::BFloat16) {
    return integer_to_bfloat16<From, is_signed(kSpec.from)>;
  } else if constexpr (kSpec.rounding == Rounding::Stochastic) {
    return simd_step<Cast<kSpec>, To, From, uint32_t>;
  } else {
    return simd_step<Cast<kSpec>, To, From>;
  }
}

template <size_t... K>
StepFunction find_among([[maybe_unused]] const CastSpec& spec, std::index_sequence<K...> /*all*/) {
  StepFunction found = nullptr;
  ((found = kCommonCasts[K] == spec ? step_for<kCommonCasts[K]>() : found), ...);
  return found;
}

}  // namespace

StepFunction find_cast(const CastSpec& spec) {
  return find_among(spec, std::make_index_sequence<kCommonCasts.size()>());
}

}  // namespace lanewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanewise::cpu {

StepFunction cast_step(Target target, const CastSpec& spec) {
  const StepFunction common = LANEWISE_ON_TARGET(target, find_cast)(spec);
  const bool truncates = is_float(spec.from) && !is_narrow(spec.from) && is_integer(spec.to) &&
                         spec.rounding == Rounding::TowardZero;
  return common == nullptr && truncates ? truncation_step(target, spec.from, spec.to) : common;
}

}  // namespace lanewise::cpu
#endif
