#include "backends/hip/api.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "core/text.h"

namespace lanewise::hip {
namespace {

constexpr std::string_view kAdvice =
    "install ROCm 6 or later (ROCM_PATH may name its folder), or PyTorch for ROCm";

/// A Python package's copy comes before the system's: PyTorch will load that one, and two runtimes
/// in a process do not know each other's memory.
std::vector<std::string> runtime_candidates() {
  std::vector<std::string> candidates;
  const auto look_in = [&](std::string_view folder) {
    for (const std::string& path : find_libraries(text(folder, "/lib/libamdhip64.so*"))) {
      candidates.push_back(path);
    }
  };
  look_in("torch");
  look_in("_rocm_sdk_core");
  if (const char* named = std::getenv("ROCM_PATH")) look_in(named);
  candidates.insert(candidates.end(), {"libamdhip64.so.7", "libamdhip64.so.6"});
  look_in("/opt/rocm");
  return candidates;
}

/// Only the runtime's own hipRTC is sure to make code that it can load.
std::vector<std::string> compiler_candidates() {
  const std::string folder = folder_of(reinterpret_cast<void*>(driver().init));
  const std::string release = driver().release();
  const std::string file = text("libhiprtc.so.", release.substr(0, release.find('.')));
  return {folder + file, folder + "libhiprtc.so", file};
}

struct HipRtc : cuda_hip::Compiler {
  Output code;

  explicit HipRtc(const Library& library)
      : Compiler(library, "hip", "hipRTC", "hiprtc",
                 {.libraries = {"libamd_comgr"},
                  .variables = {"HIPRTC_", "AMD_COMGR_", "AMD_OCL_", "GPU_ENABLE_",
                                "HIP_DEVICE_LIB_PATH", "HIP_PATH", "ROCM_PATH", "LLVM_PATH"}}),
        code(library, "hiprtcGetCode") {}
};

const HipRtc& hiprtc() {
  static const HipRtc loaded(Library(compiler_candidates(), kAdvice));
  return loaded;
}

}  // namespace

Driver::Driver() : cuda_hip::Driver("hip") {
  const Library library(runtime_candidates(), kAdvice);
#define LANEWISE_BIND(name, cuda, symbol, ...) library.bind(name, #symbol);
  LANEWISE_COMMON_CALLS(LANEWISE_BIND)
#undef LANEWISE_BIND
  library.bind(current_device, "hipGetDevice");
  library.bind(set_device, "hipSetDevice");
  library.bind(version_, "hipRuntimeGetVersion");
  library.bind(properties_, "hipGetDevicePropertiesR0600");
  library.bind(take_last_error_, "hipGetLastError");
  library.bind(error_string_, "hipGetErrorString");
}

std::string Driver::target_of(int device) const {
  Properties properties{};
  check(properties_(&properties, device), "querying the device");
  return properties.target.data();
}

std::string Driver::release() const {
  int version = 0;
  version_(&version);
  return text(version / 10'000'000, ".", version / 100'000 % 100);
}

// A handle serves, since HIP ends a stream's work before it frees the stream. One handle stands
// for a stream of each thread: those get odd numbers, which no handle has.
uint64_t Driver::identify(Handle stream) const {
  constexpr uintptr_t kPerThread = 2;
  static std::atomic<uint64_t> threads = 0;
  thread_local const uint64_t own = 2 * ++threads + 1;
  const auto handle = reinterpret_cast<uintptr_t>(stream);
  return handle == kPerThread ? own : handle;
}

// Here and in `explain`: HIP remembers a failed call, and the caller's next check would blame its
// own kernel for it.
bool Driver::has_happened(Handle event) const {
  if (query_event(event) == 0) return true;
  take_last_error_();
  return false;
}

const char* Driver::explain(Status status) const {
  take_last_error_();
  return error_string_(status);
}

// The loan never ends: HIP does not promise that a graph's instances keep its user objects alive.
void Driver::after_graph(Handle /*graph*/, void* /*loan*/, void (* /*release*/)(void*)) const {}

const Driver& driver() {
  // Never destroyed: a tensor may be freed at exit.
  static const Driver& loaded = *new Driver;
  return loaded;
}

void load_compiler() { hiprtc(); }

std::string compile(const std::string& source, const std::string& target) {
  const std::string processor = "--offload-arch=" + target;
  const std::array options{processor.c_str(),
                           "-ffp-contract=off",
                           "-fhip-fp32-correctly-rounded-divide-sqrt",
                           "-fno-gpu-flush-denormals-to-zero",
                           "-std=c++17",
                           "-w"};
  return hiprtc().compile(source, options, hiprtc().code);
}

}  // namespace lanewise::hip
