// HIP's NVIDIA platform as a library. HIP ships it as static inline functions over CUDA; here they
// are exported, so that the back end loads them as it loads AMD's runtime.
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_profiler_api.h>
#include <cuda_runtime.h>
#include <nvrtc.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "backends/hip/api.h"

// Debian's headers are from HIP 5.2, and CUDA 13 has since changed these. None is used.
#define UNUSED(...) cudaErrorNotSupported
#define cudaMemAdvise UNUSED
#define cudaMemPrefetchAsync UNUSED
#define cudaBindTexture UNUSED
#define cudaBindTexture2D UNUSED
#define cudaGetTextureAlignmentOffset UNUSED
#define cudaLaunchCooperativeKernelMultiDevice UNUSED
#define cuCtxCreate_v4(...) CUDA_ERROR_NOT_SUPPORTED
#define cudaDevAttrCooperativeMultiDeviceLaunch cudaDevAttrCooperativeLaunch
struct OlderProperties : cudaDeviceProp {
  int clockRate, computeMode, memoryClockRate;
  int cooperativeMultiDeviceLaunch, kernelExecTimeoutEnabled;
};
#define cudaDeviceProp OlderProperties

// Machine code, as on AMD, so that loading a module compiles nothing.
#define nvrtcGetPTX nvrtcGetCUBIN
#define nvrtcGetPTXSize nvrtcGetCUBINSize

// These two are wrapped below.
#define hiprtcCompileProgram compile_with_nvrtc_options
#define hipRuntimeGetVersion cuda_version

#define __HIP_PLATFORM_NVIDIA__
#define static
#define inline
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#undef inline
#undef static
#undef hiprtcCompileProgram
#undef hipRuntimeGetVersion

extern "C" {

hipError_t hipRuntimeGetVersion(int* version) {
  *version = HIP_VERSION;
  return hipSuccess;
}

// The platform hands options to NVRTC as they are, and ours are Clang's.
hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char** options) {
  std::vector<std::string> translated;
  for (const std::string& option : std::vector<std::string>(options, options + count)) {
    translated.push_back(option.starts_with("--offload-arch=") ? "-arch=" + option.substr(15)
                         : option == "-ffp-contract=off"       ? "--fmad=false"
                         : option == "-fhip-fp32-correctly-rounded-divide-sqrt" ? "--prec-sqrt=true"
                         : option == "-fno-gpu-flush-denormals-to-zero"         ? "--ftz=false"
                                                                                : option);
  }
  std::vector<const char*> pointers;
  for (const std::string& option : translated) pointers.push_back(option.c_str());
  return compile_with_nvrtc_options(program, count, pointers.data());
}

// The headers show this one to nvcc alone.
hipError_t hipStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                      unsigned long long* id, cudaGraph_t* graph,
                                      const cudaGraphNode_t** nodes, size_t* count) {
  return hipCUDAErrorTohipError(
      cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, nullptr, count));
}

// The rest came after HIP 5.2.

hipError_t hipThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return hipCUDAErrorTohipError(cudaThreadExchangeStreamCaptureMode(mode));
}

hipError_t hipGetDevicePropertiesR0600(lanewise::hip::Properties* properties, int device) {
  cudaDeviceProp found{};
  const cudaError_t status = cudaGetDeviceProperties(&found, device);
  std::sprintf(properties->target.data(), "sm_%d%d", found.major, found.minor);
  return hipCUDAErrorTohipError(status);
}
}
