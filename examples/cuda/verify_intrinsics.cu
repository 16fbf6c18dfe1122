// Points the verifier at kernels of one's own: CUDA's cast intrinsics, in all four modes.
//
//   verify_intrinsics [FRACTION]
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <stdexcept>

#include "lanewise/verify.h"

namespace verify = lanewise::verify;
using lanewise::DType;
using lanewise::Rounding;

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
auto device_array(size_t count) {
  T* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)));
  return std::unique_ptr<T, decltype(&cudaFree)>(memory, cudaFree);
}

// The kernel under test is Family::convert.
#define FAMILY(Family, Source, Result, intrinsic)             \
  struct Family {                                             \
    using From = Source;                                      \
    using To = Result;                                        \
    static constexpr const char* kName = #intrinsic;          \
    __device__ static To convert(From x, Rounding rounding) { \
      switch (rounding) {                                     \
        case Rounding::NearestEven: return intrinsic##_rn(x); \
        case Rounding::TowardZero: return intrinsic##_rz(x);  \
        case Rounding::Up: return intrinsic##_ru(x);          \
        default: return intrinsic##_rd(x);                    \
      }                                                       \
    }                                                         \
  }

FAMILY(FloatToHalf, float, __half, __float2half);
FAMILY(FloatToBFloat16, float, __nv_bfloat16, __float2bfloat16);
FAMILY(FloatToInt, float, int, __float2int);
FAMILY(FloatToLong, float, long long, __float2ll);
FAMILY(DoubleToFloat, double, float, __double2float);
FAMILY(DoubleToInt, double, int, __double2int);
FAMILY(LongToHalf, long long, __half, __ll2half);

template <class Family>
__global__ void convert_all(const typename Family::From* x, typename Family::To* results,
                            size_t count, Rounding rounding) {
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) results[i] = Family::convert(x[i], rounding);
}

/// All that the verifier needs: from a batch of inputs on the host to its results.
template <class Family>
void launch(const verify::Batch& batch, Rounding rounding) {
  constexpr unsigned kThreads = 256;
  const size_t count = batch.count;
  const auto x = device_array<typename Family::From>(count);
  const auto results = device_array<typename Family::To>(count);
  check(cudaMemcpy(x.get(), batch.x, count * sizeof(*x), cudaMemcpyHostToDevice));
  convert_all<Family>
      <<<(count + kThreads - 1) / kThreads, kThreads>>>(x.get(), results.get(), count, rounding);
  check(cudaGetLastError());
  check(cudaMemcpy(batch.results, results.get(), count * sizeof(*results), cudaMemcpyDeviceToHost));
}

template <class Family>
void sweep(DType from, DType to, double fraction, std::vector<verify::Report>& reports) {
  for (const Rounding rounding :
       {Rounding::NearestEven, Rounding::TowardZero, Rounding::Up, Rounding::Down}) {
    const verify::Sweep sweep = verify::cast_sweep(
        {from, to, rounding}, [=](const verify::Batch& batch) { launch<Family>(batch, rounding); });
    reports.push_back(verify::run(sweep, {.fraction = fraction, .failures_kept = 2}));
    reports.back().implementation = Family::kName;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const double fraction = argc > 1 ? std::atof(argv[1]) : 1e-3;
  std::vector<verify::Report> reports;
  sweep<FloatToHalf>(DType::Float32, DType::Float16, fraction, reports);
  sweep<FloatToBFloat16>(DType::Float32, DType::BFloat16, fraction, reports);
  sweep<FloatToInt>(DType::Float32, DType::Int32, fraction, reports);
  sweep<FloatToLong>(DType::Float32, DType::Int64, fraction, reports);
  sweep<DoubleToFloat>(DType::Float64, DType::Float32, fraction, reports);
  sweep<DoubleToInt>(DType::Float64, DType::Int32, fraction, reports);
  sweep<LongToHalf>(DType::Int64, DType::Float16, fraction, reports);
  std::cout << verify::to_table(reports);

  // CUDA has its own integer for NaN. Any other mismatch is a surprise.
  for (const verify::Report& report : reports) {
    const verify::Tally& nan = report.by_class[static_cast<int>(verify::InputClass::NaN)];
    if (report.mismatches() > nan.mismatches) return 1;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "verify_intrinsics: " << error.what() << "\n";
  return 2;
}
