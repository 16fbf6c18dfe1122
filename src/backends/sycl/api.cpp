#include "backends/sycl/api.h"

#include <algorithm>

#include "core/library.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::sycl {
namespace {

std::vector<std::string> loaded_runtimes() { return loaded_libraries("libsycl.so"); }

const Module& load_module() {
  const Library library({folder_of(reinterpret_cast<void*>(load_module)) + "liblanewise_sycl.so"},
                        "install oneAPI or PyPI's intel-sycl-rt, then build lanewise again");
  // One runtime would read the other's queues in the wrong layout.
  if (const std::vector<std::string> runtimes = loaded_runtimes(); runtimes.size() > 1) {
    throw DeviceError(text("this process has loaded ", join(runtimes, " and "),
                           "; build lanewise against the SYCL runtime that the rest of it uses"));
  }
  const Module* (*get)() = nullptr;
  library.bind(get, "lanewise_sycl_module");
  return *get();
}

std::string how_to_get_a_device() {
  // PyPI's package cannot register its driver, since it does not know where it will lie.
  for (const std::string& runtime : loaded_runtimes()) {
    const std::string folder = runtime.substr(0, runtime.rfind('/'));
    for (const std::string& driver : find_libraries(folder + "/libintelocl.so")) {
      return "install the GPU's driver, or for the CPU set OCL_ICD_FILENAMES=" + driver;
    }
  }
  return "install the GPU's driver, or for the CPU PyPI's intel-opencl-rt";
}

}  // namespace

const Module& module() {
  static const Module& loaded = load_module();
  return loaded;
}

int count_devices() {
  static const std::vector<std::string> obstacles = module().obstacles();
  if (obstacles.empty()) throw DeviceError("the SYCL runtime found none; " + how_to_get_a_device());
  if (!obstacles[0].empty()) {
    throw DeviceError(obstacles[0] + ", or leave it out with ONEAPI_DEVICE_SELECTOR");
  }
  return static_cast<int>(std::ranges::find_if_not(obstacles, &std::string::empty) -
                          obstacles.begin());
}

}  // namespace lanewise::sycl
