// An AMD GPU as a device.
#include <limits>

#include "backends/cuda_hip/runtime.h"
#include "backends/hip/api.h"
#include "backends/hip/dialect.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace hip {
namespace {

class HipRuntime final : public cuda_hip::Gpu {
 public:
  explicit HipRuntime(int index)
      : Gpu(driver(), index, std::numeric_limits<uint32_t>::max() / kWorkgroup),
        target_(driver().target_of(device())) {
    const cuda_hip::RelaxedCapture relaxed(driver());
    flaws_ = probe(*this, true);
  }

  std::string description() const override {
    return text(describe(text(target_, ", wavefronts of ", attribute(kWarpSizeAttribute))),
                ", HIP ", driver().release(), "; ", lanewise::describe(flaws_));
  }

  const Flaws* flaws() const override { return &flaws_; }

 protected:
  Dialect dialect() const override { return hip::dialect(flaws_); }

  std::string build(const std::string& source) const override {
    return hip::compile(source, target_);
  }

  int enter() const override {
    int found = device();
    driver().current_device(&found);
    driver().set_device(device());
    return found == device() ? cuda_hip::kAlreadyCurrent : found;
  }

  void leave(int entered) const override { driver().set_device(entered); }

 private:
  std::string target_;
  Flaws flaws_;
};

int count() {
  int devices = 0;
  if (driver().init(0) != 0 || driver().device_count(&devices) != 0 || devices == 0) {
    throw DeviceError(text("HIP ", driver().release(),
                           " found no GPU; it needs the amdgpu driver, and access to /dev/kfd"));
  }
  load_compiler();  // without one no kernel can run
  return devices;
}

std::string emit(const Program& program, std::string_view target) {
  if (!target.empty() && !target.starts_with("gfx")) {
    throw ValueError(text("hip: target is '", target, "', but must be a name like gfx942"));
  }
  return print(program, dialect({})).text;
}

}  // namespace
}  // namespace hip

extern const Backend kHipBackend{
    "hip", 10, hip::count,
    [](int index) -> std::unique_ptr<Runtime> { return std::make_unique<hip::HipRuntime>(index); },
    hip::emit};

}  // namespace lanewise
