// An NVIDIA GPU as a device, in its primary context.
#include <charconv>
#include <limits>

#include "backends/cuda/api.h"
#include "backends/cuda/dialect.h"
#include "backends/cuda/instructions.h"
#include "backends/cuda/nvrtc.h"
#include "backends/cuda_hip/runtime.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace cuda {
namespace {

enum Attribute : uint8_t { kMajor = 75, kMinor = 76, kMemoryPools = 115 };

/// 90 for sm_90.
int architecture_of(int index) {
  int device = 0;
  int major = 0;
  int minor = 0;
  driver().check(driver().device(&device, index), "opening the device");
  driver().check(driver().device_attribute(&major, kMajor, device), "querying the device");
  driver().check(driver().device_attribute(&minor, kMinor, device), "querying the device");
  return 10 * major + minor;
}

class CudaRuntime final : public cuda_hip::Gpu {
 public:
  explicit CudaRuntime(int index)
      : Gpu(driver(), index, std::numeric_limits<int32_t>::max()),
        architecture_(architecture_of(index)),
        target_(target_for(architecture_)) {
    if (attribute(kMemoryPools) != 0) use_memory_pools();
    driver().check(driver().retain_context(&context_, device()), "opening the device");
  }

  std::string description() const override {
    return text(describe(text("sm_", architecture_)), ", ", target_.name(),
                target_.architecture == architecture_ ? "" : " for " + target_.option());
  }

  bool converts(const CastSpec& spec, bool uncorrected) const override {
    return cuda::converts(spec, uncorrected, target_.architecture);
  }

 protected:
  Dialect dialect() const override { return cuda::dialect(target_.architecture); }

  std::string build(const std::string& source) const override { return target_.compile(source); }

  int enter() const override {
    Handle found = nullptr;
    driver().current_context(&found);
    const bool pushed = found != context_ && driver().push_context(context_) == 0;
    return pushed ? 0 : cuda_hip::kAlreadyCurrent;
  }

  void leave(int /*entered*/) const override {
    Handle popped = nullptr;
    driver().pop_context(&popped);
  }

 private:
  int architecture_;
  Target target_;
  Handle context_ = nullptr;
};

int count() {
  int devices = 0;
  driver().check(driver().device_count(&devices), "counting the devices");
  if (devices == 0) throw DeviceError("NVIDIA's driver found no GPU");
  // Without a compiler no kernel can run. One GPU that lacks it must not hide the others.
  for (int index = 0;; ++index) {
    try {
      target_for(architecture_of(index));
      return devices;
    } catch (const DeviceError&) {
      if (index + 1 == devices) throw;
    }
  }
}

std::string emit(const Program& program, std::string_view target) {
  constexpr std::string_view kPrefix = "sm_";
  int architecture = 90;
  if (!target.empty()) {
    const char* const end = target.data() + target.size();
    if (!target.starts_with(kPrefix) || target == kPrefix ||
        std::from_chars(target.data() + kPrefix.size(), end, architecture).ptr != end) {
      throw ValueError(text("cuda: target is '", target, "', but must be a name like sm_75"));
    }
  }
  return print(program, dialect(architecture)).text;
}

}  // namespace
}  // namespace cuda

extern const Backend kCudaBackend{"cuda", 2, cuda::count,
                                  [](int index) -> std::unique_ptr<Runtime> {
                                    return std::make_unique<cuda::CudaRuntime>(index);
                                  },
                                  cuda::emit};

}  // namespace lanewise
