// An NVIDIA GPU as a device, in its primary context.
#include <charconv>
#include <limits>

#include "backends/cuda/api.h"
#include "backends/cuda/dialect.h"
#include "backends/cuda_hip/runtime.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace cuda {
namespace {

class CudaRuntime final : public cuda_hip::Gpu {
 public:
  explicit CudaRuntime(int index)
      : Gpu(driver(), index, std::numeric_limits<int32_t>::max()),
        architecture_(10 * attribute(kMajor) + attribute(kMinor)) {
    if (attribute(kMemoryPools) != 0) use_memory_pools();
    driver().check(driver().retain_context(&context_, device()), "opening the device");
  }

  std::string description() const override {
    return text(describe(text("sm_", architecture_)), ", ", compiler_name());
  }

  bool converts(const CastSpec& spec, bool uncorrected) const override {
    return cuda::converts(spec, uncorrected, architecture_);
  }

 protected:
  Dialect dialect() const override { return cuda::dialect(architecture_); }

  std::string build(const std::string& source) const override {
    return cuda::compile(source, architecture_);
  }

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
  enum Attribute : uint8_t { kMajor = 75, kMinor = 76, kMemoryPools = 115 };

  int architecture_;
  Handle context_ = nullptr;
};

int count() {
  int devices = 0;
  driver().check(driver().device_count(&devices), "counting the devices");
  if (devices == 0) throw DeviceError("NVIDIA's driver found no GPU");
  compiler_name();  // without a compiler no kernel can run
  return devices;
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
