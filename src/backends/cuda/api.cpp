#include "backends/cuda/api.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/library.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::cuda {
namespace {

/// A driver runs no code from a newer major version of NVRTC.
std::vector<std::string> nvrtc_candidates() {
  constexpr int kOldest = 12;
  int version = 0;
  driver().version(&version);
  std::vector<std::string> candidates;
  for (int major = std::max(version / 1000, kOldest); major >= kOldest; --major) {
    const std::string file = text("libnvrtc.so.", major);
    candidates.push_back(file);
    for (const char* folder : {"nvidia/*/lib/", "/usr/local/cuda*/lib64/"}) {
      for (const std::string& path : find_libraries(folder + file)) candidates.push_back(path);
    }
  }
  return candidates;
}

struct Nvrtc : cuda_hip::Compiler {
  Status (*count_architectures)(int*) = nullptr;
  Status (*architectures)(int*) = nullptr;
  Output cubin, ptx;

  explicit Nvrtc(const Library& library)
      : Compiler(library, "cuda", "NVRTC", "nvrtc"),
        cubin(library, "nvrtcGetCUBIN"),
        ptx(library, "nvrtcGetPTX") {
    library.bind(count_architectures, "nvrtcGetNumSupportedArchs");
    library.bind(architectures, "nvrtcGetSupportedArchs");
    // NVRTC opens its built-ins by bare name, which fails in a Python package's folder.
    const std::string folder = folder_of(reinterpret_cast<void*>(architectures));
    dlopen(text(folder, "libnvrtc-builtins.so.", release()).c_str(), RTLD_NOW);
  }

  int newest_architecture() const {
    int count = 0;
    count_architectures(&count);
    std::vector<int> all(count);
    architectures(all.data());
    return std::ranges::max(all);
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded(
      Library(nvrtc_candidates(),
              "install the CUDA toolkit, PyTorch for CUDA, or PyPI's nvidia-cuda-nvrtc"));
  return loaded;
}

}  // namespace

Driver::Driver() : cuda_hip::Driver("cuda") {
  constexpr std::string_view kAdvice = "install NVIDIA's driver, version 525 or later";
  const Library library({"libcuda.so.1"}, kAdvice);
#define LANEWISE_BIND(name, symbol, ...) library.bind(name, #symbol);
  LANEWISE_COMMON_CALLS(LANEWISE_BIND)
  LANEWISE_CUDA_CALLS(LANEWISE_BIND)
#undef LANEWISE_BIND
  library.bind(allocate_async, "cuMemAllocAsync");
  library.bind(free_async, "cuMemFreeAsync");
  try {
    check(init(0), "starting the driver");
  } catch (const DeviceError& error) {
    throw DeviceError(text(error.what(), "; ", kAdvice, ", and let this process see a GPU"));
  }
}

uint64_t Driver::identify(Handle stream) const {
  uint64_t id = 0;
  check(stream_id(stream, &id), "identifying the stream");
  return id;
}

void Driver::after_graph(Handle graph, void* loan, void (*release)(void*)) const {
  constexpr unsigned kNoDestructorSync = 1;
  constexpr unsigned kMove = 1;
  Handle object = nullptr;
  const Status created = create_user_object(&object, loan, release, 1, kNoDestructorSync);
  if (created != 0) release(loan);
  check(created, "lending a table to a graph");
  check(give_to_graph(graph, object, 1, kMove), "lending a table to a graph");
}

const char* Driver::explain(Status status) const {
  const char* cause = nullptr;
  error_string(status, &cause);
  return cause;
}

const Driver& driver() {
  // Never destroyed: a tensor may be freed at exit.
  static const Driver& loaded = *new Driver;
  return loaded;
}

std::string compiler_name() { return nvrtc().name(); }

std::string compile(const std::string& source, int architecture) {
  const Nvrtc& api = nvrtc();
  const int newest = api.newest_architecture();
  const std::string target =
      architecture <= newest ? text("-arch=sm_", architecture) : text("-arch=compute_", newest);
  const std::array options{target.c_str(), "--fmad=false", "--std=c++17", "--disable-warnings"};
  return api.compile(source, options, architecture <= newest ? api.cubin : api.ptx);
}

}  // namespace lanewise::cuda
