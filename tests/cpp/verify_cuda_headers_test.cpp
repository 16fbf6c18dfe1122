// The oracle against the host-side conversions in CUDA's headers. Needs no GPU and no CUDA library.
#include <gtest/gtest.h>

#include "lanewise/verify.h"

#if __has_include(<cuda_fp8.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace lanewise::verify {
namespace {

using enum DType;
using enum Rounding;

template <class From, class Convert>
void expect_agrees(const Cast& cast, Convert convert) {
  auto launch = [&](const Batch& batch) {
    auto* x = static_cast<const From*>(batch.x);
    auto* results = static_cast<decltype(convert(*x))*>(batch.results);
    for (size_t i = 0; i < batch.count; ++i) results[i] = convert(x[i]);
  };
  const Report report =
      run(cast_sweep(cast, launch), {.fraction = sizeof(From) == 8 ? 0.01 : 5e-5});
  EXPECT_TRUE(report.passed()) << to_table({&report, 1});
}

TEST(VerifyCudaHeaders, Float16) {
  expect_agrees<float>({Float32, Float16, NearestEven}, __float2half_rn);
  expect_agrees<float>({Float32, Float16, TowardZero}, __float2half_rz);
  expect_agrees<float>({Float32, Float16, Up}, __float2half_ru);
  expect_agrees<float>({Float32, Float16, Down}, __float2half_rd);
  expect_agrees<double>({Float64, Float16}, __double2half);
  expect_agrees<long long>({Int64, Float16, Down}, __ll2half_rd);
  expect_agrees<__half>({Float16, Float32}, __half2float);
}

TEST(VerifyCudaHeaders, BFloat16) {
  expect_agrees<float>({Float32, BFloat16, NearestEven}, __float2bfloat16_rn);
  expect_agrees<float>({Float32, BFloat16, TowardZero}, __float2bfloat16_rz);
  expect_agrees<float>({Float32, BFloat16, Up}, __float2bfloat16_ru);
  expect_agrees<float>({Float32, BFloat16, Down}, __float2bfloat16_rd);
  expect_agrees<double>({Float64, BFloat16}, __double2bfloat16);
  expect_agrees<__nv_bfloat16>({BFloat16, Float32}, __bfloat162float);
}

TEST(VerifyCudaHeaders, Float8) {
  for (DType type : {Float8E4M3FN, Float8E5M2}) {
    const auto kind = type == Float8E5M2 ? __NV_E5M2 : __NV_E4M3;
    for (bool saturate : {false, true}) {
      const auto limit = saturate ? __NV_SATFINITE : __NV_NOSAT;
      expect_agrees<float>({Float32, type, NearestEven, saturate},
                           [=](float x) { return __nv_cvt_float_to_fp8(x, limit, kind); });
      expect_agrees<double>({Float64, type, NearestEven, saturate},
                            [=](double x) { return __nv_cvt_double_to_fp8(x, limit, kind); });
    }
    expect_agrees<uint8_t>({type, Float16},
                           [=](uint8_t x) { return __nv_cvt_fp8_to_halfraw(x, kind).x; });
  }
}

}  // namespace
}  // namespace lanewise::verify
#else
TEST(VerifyCudaHeaders, Missing) { GTEST_SKIP() << "cuda_fp8.h is not on the include path"; }
#endif
