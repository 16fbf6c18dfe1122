// One file of a program defines metal-cpp's selectors. Ours are hidden, so a caller may have its
// own.
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#include "backends/metal/api.h"

#include "backends/metal/dialect.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::metal {
namespace {

NS::String* to_string(const char* characters) {
  return NS::String::string(characters, NS::UTF8StringEncoding);
}

}  // namespace

const std::vector<Owned<MTL::Device>>& all_devices() {
  static const std::vector<Owned<MTL::Device>> found = [] {
    const Pool pool;
    const Owned<NS::Array> listed = NS::TransferPtr(MTL::CopyAllDevices());
    std::vector<Owned<MTL::Device>> devices;
    for (NS::UInteger i = 0; listed && i < listed->count(); ++i) {
      devices.push_back(NS::RetainPtr(listed->object<MTL::Device>(i)));
    }
    return devices;
  }();
  return found;
}

std::string describe(const NS::Error* error) {
  return error != nullptr ? error->localizedDescription()->utf8String() : "no cause was given";
}

Owned<MTL::ComputePipelineState> compile(MTL::Device* device, const std::string& source) {
  const Pool pool;
  NS::Error* error = nullptr;
  const auto check = [&](auto* made) {
    if (made == nullptr) throw DeviceError(text("metal: a kernel was refused: ", describe(error)));
    return NS::TransferPtr(made);
  };
  const auto options = check(MTL::CompileOptions::alloc()->init());
  options->setFastMathEnabled(false);
  options->setLanguageVersion(MTL::LanguageVersion3_0);
  const auto library = check(device->newLibrary(to_string(source.c_str()), options.get(), &error));
  const auto function = check(library->newFunction(to_string(kKernelName)));
  auto pipeline = check(device->newComputePipelineState(function.get(), &error));
  if (pipeline->maxTotalThreadsPerThreadgroup() < kWorkgroup) {
    throw DeviceError(text("metal: a kernel is too large for threadgroups of ", kWorkgroup));
  }
  return pipeline;
}

}  // namespace lanewise::metal
