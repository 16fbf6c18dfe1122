// Metal, through Apple's metal-cpp.
#pragma once

#include <Metal/Metal.hpp>
#include <string>
#include <vector>

namespace lanewise::metal {

template <class Object>
using Owned = NS::SharedPtr<Object>;

/// Frees what Metal autoreleases until the end of the scope. The caller's thread may have no pool.
class Pool {
 private:
  Owned<NS::AutoreleasePool> pool_ = NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
};

const std::vector<Owned<MTL::Device>>& all_devices();

/// Throws a DeviceError with the compiler's message.
Owned<MTL::ComputePipelineState> compile(MTL::Device* device, const std::string& source);

std::string describe(const NS::Error* error);

}  // namespace lanewise::metal
