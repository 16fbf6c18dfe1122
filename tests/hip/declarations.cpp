// Compiles if what the back end declares for itself agrees with AMD's header.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <utility>

#include "backends/hip/api.h"

namespace lanewise::cuda_hip {

template <class... Parameters>
using Sizes = std::index_sequence<sizeof(Parameters)...>;

template <class... Ours, class... Theirs>
requires std::is_same_v<Sizes<Ours...>, Sizes<Theirs...>>
constexpr bool agree(Status (*)(Ours...), hipError_t (*)(Theirs...)) { return true; }

#define CHECK(name, cuda, hip, ...) static_assert(agree(decltype(Driver::name)(), hip));
LANEWISE_COMMON_CALLS(CHECK)

static_assert(sizeof(hip::Properties) == sizeof(hipDeviceProp_tR0600));
static_assert(offsetof(hip::Properties, target) == offsetof(hipDeviceProp_tR0600, gcnArchName));
static_assert(hip::kWarpSizeAttribute == hipDeviceAttributeWarpSize);

// The shared code passes CUDA's numbers.
static_assert(hipErrorOutOfMemory == 2 && hipStreamCaptureModeRelaxed == 2);
static_assert(hipEventDisableTiming == 2 && hipStreamNonBlocking == 1);
static_assert(hipStreamCaptureStatusNone == 0);

}  // namespace lanewise::cuda_hip
