#include "backends/cuda/api.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "core/library.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::cuda {
namespace {

void check(const Driver& api, Status status, const char* doing) {
  constexpr Status kOutOfMemory = 2;
  if (status == 0) return;
  const char* cause = nullptr;
  api.error_string(status, &cause);
  const std::string message =
      text("cuda: ", doing, " failed: ", cause != nullptr ? cause : "", " (error ", status, ")");
  if (status == kOutOfMemory) throw OutOfMemory(message);
  throw DeviceError(message);
}

Driver load_driver() {
  const Library library({"libcuda.so.1"}, "install NVIDIA's driver, version 525 or later");
  Driver api{};
#define LANEWISE_BIND(name, symbol, ...) library.bind(api.name, #symbol);
  LANEWISE_CUDA_DRIVER(LANEWISE_BIND)
#undef LANEWISE_BIND
  check(api, api.init(0), "starting the driver");
  return api;
}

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

struct Nvrtc {
  Status (*version)(int*, int*);
  Status (*count_architectures)(int*);
  Status (*architectures)(int*);
  Status (*create)(Handle*, const char*, const char*, int, const char* const*, const char* const*);
  Status (*destroy)(Handle*);
  Status (*compile)(Handle, int, const char* const*);
  struct Output {
    Status (*size)(Handle, size_t*);
    Status (*get)(Handle, char*);

    std::string operator()(Handle program) const {
      size_t bytes = 0;
      size(program, &bytes);
      std::string content(bytes, '\0');
      get(program, content.data());
      return content;
    }
  } log, cubin, ptx;

  Nvrtc() {
    const Library library(
        nvrtc_candidates(),
        "install the CUDA toolkit, PyTorch for CUDA, or PyPI's nvidia-cuda-nvrtc");
    library.bind(version, "nvrtcVersion");
    library.bind(count_architectures, "nvrtcGetNumSupportedArchs");
    library.bind(architectures, "nvrtcGetSupportedArchs");
    library.bind(create, "nvrtcCreateProgram");
    library.bind(destroy, "nvrtcDestroyProgram");
    library.bind(compile, "nvrtcCompileProgram");
    library.bind(log.size, "nvrtcGetProgramLogSize");
    library.bind(log.get, "nvrtcGetProgramLog");
    library.bind(cubin.size, "nvrtcGetCUBINSize");
    library.bind(cubin.get, "nvrtcGetCUBIN");
    library.bind(ptx.size, "nvrtcGetPTXSize");
    library.bind(ptx.get, "nvrtcGetPTX");
    // NVRTC opens its built-ins by bare name, which fails in a Python package's folder.
    Dl_info found{};
    if (dladdr(reinterpret_cast<void*>(version), &found) == 0) return;
    const std::string path = found.dli_fname;
    dlopen(text(path.substr(0, path.rfind('/') + 1), "libnvrtc-builtins.so.", release()).c_str(),
           RTLD_NOW);
  }

  std::string release() const {
    int major = 0;
    int minor = 0;
    version(&major, &minor);
    return text(major, ".", minor);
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
  static const Nvrtc loaded;
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

void check(Status status, const char* doing) {
  if (status != 0) check(driver(), status, doing);
}

std::string compiler_name() { return "NVRTC " + nvrtc().release(); }

std::string compile(const std::string& source, int architecture) {
  const Nvrtc& api = nvrtc();
  const int newest = api.newest_architecture();
  const std::string target =
      architecture <= newest ? text("-arch=sm_", architecture) : text("-arch=compute_", newest);
  const std::array options{target.c_str(), "--fmad=false", "--std=c++17", "--disable-warnings"};
  Handle program = nullptr;
  if (api.create(&program, source.c_str(), "lanewise.cu", 0, nullptr, nullptr) != 0) {
    throw OutOfMemory("cuda: no memory to compile a kernel");
  }
  const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api.destroy);
  if (api.compile(program, options.size(), options.data()) != 0) {
    throw DeviceError(
        text("cuda: ", compiler_name(), " refused a kernel: ", api.log(program).c_str()));
  }
  return architecture <= newest ? api.cubin(program) : api.ptx(program);
}

}  // namespace lanewise::cuda
