// The parts of CUDA's driver and of NVRTC that are used, loaded at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace lanewise::cuda {

using Status = int;
using Handle = void*;
using Address = uint64_t;

// X(our name, its symbol, its parameters)
#define LANEWISE_CUDA_DRIVER(X)                                                                  \
  X(init, cuInit, unsigned)                                                                      \
  X(version, cuDriverGetVersion, int*)                                                           \
  X(error_string, cuGetErrorString, Status, const char**)                                        \
  X(device_count, cuDeviceGetCount, int*)                                                        \
  X(device, cuDeviceGet, int*, int)                                                              \
  X(device_name, cuDeviceGetName, char*, int, int)                                               \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                      \
  X(device_memory, cuDeviceTotalMem_v2, size_t*, int)                                            \
  X(retain_context, cuDevicePrimaryCtxRetain, Handle*, int)                                      \
  X(current_context, cuCtxGetCurrent, Handle*)                                                   \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                   \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                    \
  X(synchronize_context, cuCtxSynchronize, void)                                                 \
  X(allocate, cuMemAlloc_v2, Address*, size_t)                                                   \
  X(free, cuMemFree_v2, Address)                                                                 \
  X(allocate_async, cuMemAllocAsync, Address*, size_t, Handle)                                   \
  X(free_async, cuMemFreeAsync, Address, Handle)                                                 \
  X(allocate_pinned, cuMemHostAlloc, void**, size_t, unsigned)                                   \
  X(upload, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                          \
  X(download, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                              \
  X(create_stream, cuStreamCreate, Handle*, unsigned)                                            \
  X(stream_id, cuStreamGetId, Handle, uint64_t*)                                                 \
  X(synchronize, cuStreamSynchronize, Handle)                                                    \
  X(capture_info, cuStreamGetCaptureInfo_v2, Handle, int*, uint64_t*, Handle*, void*, size_t*)   \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                              \
  X(create_user_object, cuUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned) \
  X(give_to_graph, cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned)                  \
  X(create_event, cuEventCreate, Handle*, unsigned)                                              \
  X(record_event, cuEventRecord, Handle, Handle)                                                 \
  X(query_event, cuEventQuery, Handle)                                                           \
  X(wait_for_event, cuEventSynchronize, Handle)                                                  \
  X(load_module, cuModuleLoadData, Handle*, const void*)                                         \
  X(find_function, cuModuleGetFunction, Handle*, Handle, const char*)                            \
  X(launch, cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    unsigned, Handle, void**, void**)

struct Driver {
#define LANEWISE_MEMBER(name, symbol, ...) Status (*name)(__VA_ARGS__);
  LANEWISE_CUDA_DRIVER(LANEWISE_MEMBER)
#undef LANEWISE_MEMBER
};

/// Loads and starts the driver, or throws a DeviceError that says what is missing.
const Driver& driver();

/// Throws a DeviceError or an OutOfMemory that says what was being done.
void check(Status status, const char* doing);

/// Machine code for an architecture such as 90, or PTX if NVRTC is older than the GPU.
std::string compile(const std::string& source, int architecture);

/// "NVRTC 13.0".
std::string compiler_name();

}  // namespace lanewise::cuda
