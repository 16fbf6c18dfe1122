// What CUDA and HIP have in common: HIP copies CUDA's driver and NVRTC, nearly call for call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/disk_cache.h"
#include "core/library.h"

namespace lanewise::cuda_hip {

using Status = int;
using Handle = void*;
using Address = uint64_t;

// X(our name, CUDA's symbol, HIP's symbol, the parameters)
#define LANEWISE_COMMON_CALLS(X)                                                                   \
  X(init, cuInit, hipInit, unsigned)                                                               \
  X(device_count, cuDeviceGetCount, hipGetDeviceCount, int*)                                       \
  X(device, cuDeviceGet, hipDeviceGet, int*, int)                                                  \
  X(device_name, cuDeviceGetName, hipDeviceGetName, char*, int, int)                               \
  X(device_attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, int*, int, int)                 \
  X(device_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, size_t*, int)                           \
  X(synchronize_device, cuCtxSynchronize, hipDeviceSynchronize, void)                              \
  X(allocate, cuMemAlloc_v2, hipMalloc, Address*, size_t)                                          \
  X(free, cuMemFree_v2, hipFree, Address)                                                          \
  X(allocate_pinned, cuMemHostAlloc, hipHostMalloc, void**, size_t, unsigned)                      \
  X(upload, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, Address, const void*, size_t, Handle)        \
  X(download, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, void*, Address, size_t, Handle)            \
  X(create_stream, cuStreamCreate, hipStreamCreateWithFlags, Handle*, unsigned)                    \
  X(synchronize, cuStreamSynchronize, hipStreamSynchronize, Handle)                                \
  X(capture_info, cuStreamGetCaptureInfo_v2, hipStreamGetCaptureInfo_v2, Handle, int*, uint64_t*,  \
    Handle*, void*, size_t*)                                                                       \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode,  \
    int*)                                                                                          \
  X(create_event, cuEventCreate, hipEventCreateWithFlags, Handle*, unsigned)                       \
  X(record_event, cuEventRecord, hipEventRecord, Handle, Handle)                                   \
  X(query_event, cuEventQuery, hipEventQuery, Handle)                                              \
  X(wait_for_event, cuEventSynchronize, hipEventSynchronize, Handle)                               \
  X(load_module, cuModuleLoadData, hipModuleLoadData, Handle*, const void*)                        \
  X(find_function, cuModuleGetFunction, hipModuleGetFunction, Handle*, Handle, const char*)        \
  X(launch, cuLaunchKernel, hipModuleLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, unsigned, Handle, void**, void**)

/// The calls that are the same in both, and as virtual functions those that are not.
class Driver {
 public:
#define LANEWISE_MEMBER(name, cuda, hip, ...) Status (*name)(__VA_ARGS__) = nullptr;
  LANEWISE_COMMON_CALLS(LANEWISE_MEMBER)
#undef LANEWISE_MEMBER
  /// Allocation in a stream's order, or null.
  Status (*allocate_async)(Address*, size_t, Handle) = nullptr;
  Status (*free_async)(Address, Handle) = nullptr;

  virtual ~Driver() = default;

  /// Throws a DeviceError or an OutOfMemory that says what was being done.
  void check(Status status, const char* doing) const {
    if (status != 0) fail(status, doing);
  }

  /// A number that no other stream with work under way has.
  virtual uint64_t identify(Handle stream) const = 0;
  virtual bool has_happened(Handle event) const { return query_event(event) == 0; }
  /// May call `release(loan)` once a captured graph and all its instances are gone.
  virtual void after_graph(Handle graph, void* loan, void (*release)(void*)) const = 0;

 protected:
  explicit Driver(std::string_view backend) : backend_(backend) {}
  virtual const char* explain(Status status) const = 0;

 private:
  [[noreturn]] void fail(Status status, const char* doing) const;

  std::string_view backend_;
};

/// NVRTC or hipRTC.
class Compiler {
 public:
  /// Something that a compilation leaves.
  struct Output {
    Output(const Library& library, const std::string& getter);
    std::string operator()(Handle program) const;

    Status (*size)(Handle, size_t*) = nullptr;
    Status (*get)(Handle, char*) = nullptr;
  };

  /// What decides a binary, besides the library itself. Each is the beginning of a name.
  struct Influences {
    std::vector<std::string> libraries;
    std::vector<std::string> variables;
  };

  /// `prefix` starts the name of each of the library's functions.
  Compiler(const Library& library, std::string_view backend, std::string_view title,
           const std::string& prefix, const Influences& influences);

  /// "13.0".
  std::string release() const;
  /// "NVRTC 13.0".
  std::string name() const;

  /// The result may come from the disk, so `options` must name the device, and imply `wanted`.
  std::string compile(const std::string& source, std::span<const char* const> options,
                      const Output& wanted) const;

 private:
  Handle create(const std::string& source) const;

  std::string_view backend_;
  std::string_view title_;
  Status (*version_)(int*, int*) = nullptr;
  Status (*create_)(Handle*, const char*, const char*, int, const char* const*,
                    const char* const*) = nullptr;
  Status (*destroy_)(Handle*) = nullptr;
  Status (*compile_)(Handle, int, const char* const*) = nullptr;
  Output log_;
  std::unique_ptr<const DiskCache> cache_;
};

}  // namespace lanewise::cuda_hip
