// The back end in a build without Metal: it has no devices, but can still print its source.
#include "backends/metal/dialect.h"
#include "core/backend.h"
#include "lanewise/error.h"
#include "lanewise/metal.h"

namespace lanewise {
namespace metal {
namespace {

[[noreturn]] void refuse() {
  throw DeviceError("this build has no Metal; build on macOS 14 or later, with Apple's metal-cpp");
}

}  // namespace

void* native_device(Device /*device*/) { refuse(); }
// NOLINTNEXTLINE(performance-unnecessary-value-param)
Tensor tensor(void* /*buffer*/, size_t /*offset*/, DType, Shape, Shape) { refuse(); }
Location locate(const Tensor& /*tensor*/) { refuse(); }

}  // namespace metal

extern const Backend kMetalBackend{"metal", metal::kDlpackType, []() -> int { metal::refuse(); },
                                   nullptr, metal::emit};

}  // namespace lanewise
