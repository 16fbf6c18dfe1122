// The parts of CUDA's driver that are used, loaded at run time.
#pragma once

#include "backends/cuda_hip/api.h"

namespace lanewise::cuda {

using cuda_hip::Handle;
using cuda_hip::Status;

// X(our name, its symbol, its parameters)
#define LANEWISE_CUDA_CALLS(X)                                                                   \
  X(version, cuDriverGetVersion, int*)                                                           \
  X(error_string, cuGetErrorString, Status, const char**)                                        \
  X(retain_context, cuDevicePrimaryCtxRetain, Handle*, int)                                      \
  X(current_context, cuCtxGetCurrent, Handle*)                                                   \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                   \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                    \
  X(stream_id, cuStreamGetId, Handle, uint64_t*)                                                 \
  X(create_user_object, cuUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned) \
  X(give_to_graph, cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned)

class Driver final : public cuda_hip::Driver {
 public:
#define LANEWISE_MEMBER(name, symbol, ...) Status (*name)(__VA_ARGS__) = nullptr;
  LANEWISE_CUDA_CALLS(LANEWISE_MEMBER)
#undef LANEWISE_MEMBER

  Driver();

  uint64_t identify(Handle stream) const override;
  void after_graph(Handle graph, void* loan, void (*release)(void*)) const override;

 protected:
  const char* explain(Status status) const override;
};

/// Loads and starts the driver, or throws a DeviceError that says what is missing.
const Driver& driver();

}  // namespace lanewise::cuda
