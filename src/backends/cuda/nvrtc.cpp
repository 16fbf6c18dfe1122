#include "backends/cuda/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <vector>

#include "backends/cuda/api.h"
#include "core/library.h"
#include "core/lock.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::cuda {

struct Nvrtc : cuda_hip::Compiler {
  Output cubin, ptx;
  /// A list, not a range: 12.8 has 100 and 120 but not 103, and 13 has nothing before 75.
  std::vector<int> architectures;

  explicit Nvrtc(const Library& library)
      : Compiler(library, "cuda", "NVRTC", "nvrtc",
                 {.libraries = {}, .variables = {"NVRTC_", "NVVM_", "LIBNVVM_"}}),
        cubin(library, "nvrtcGetCUBIN"),
        ptx(library, "nvrtcGetPTX") {
    Status (*count_architectures)(int*) = nullptr;
    Status (*list_architectures)(int*) = nullptr;
    library.bind(count_architectures, "nvrtcGetNumSupportedArchs");
    library.bind(list_architectures, "nvrtcGetSupportedArchs");
    int count = 0;
    count_architectures(&count);
    architectures.resize(count);
    list_architectures(architectures.data());
    // Its sm_89 lacks the fp8 conversions, which are all that sets it apart from sm_86.
    if (release() == "12.0") std::erase(architectures, 89);

    // NVRTC opens its built-ins by bare name, which fails in a Python package's folder.
    const std::string folder = folder_of(reinterpret_cast<void*>(list_architectures));
    dlopen(text(folder, "libnvrtc-builtins.so.", release()).c_str(), RTLD_NOW);
  }
};

namespace {

constexpr int kOldestMajor = 12;

/// A driver runs no code from a newer major version of NVRTC.
int newest_major() {
  int version = 0;
  driver().version(&version);
  return std::max(version / 1000, kOldestMajor);
}

std::string advice_for(int gpu) {
  constexpr int kOldestIn13 = 75;
  return newest_major() == kOldestMajor || gpu < kOldestIn13
             ? "install PyPI's nvidia-cuda-nvrtc-cu12, or the toolkit of CUDA 12"
             : "install PyPI's nvidia-cuda-nvrtc, PyTorch for CUDA, or the CUDA toolkit";
}

/// The newest first.
std::vector<std::string> candidates() {
  std::vector<std::string> paths;
  for (int major = newest_major(); major >= kOldestMajor; --major) {
    const std::string file = text("libnvrtc.so.", major);
    paths.push_back(file);
    for (const char* folder : {"nvidia/*/lib/", "/usr/local/cuda*/lib64/"}) {
      for (const std::string& path : find_libraries(folder + file)) paths.push_back(path);
    }
  }
  return paths;
}

/// A GPU runs the machine code of an earlier minor version, except among the Tegras, and the PTX of
/// any earlier architecture.
std::optional<Target> best_of(const Nvrtc& nvrtc, int gpu) {
  const auto is_tegra = [](int architecture) {
    return std::ranges::count(std::array{53, 62, 72, 87, 101, 110}, architecture) > 0;
  };
  int best = 0;
  for (const int architecture : nvrtc.architectures) {
    if (architecture == gpu) return Target{&nvrtc, gpu, false};
    if (architecture < gpu && !is_tegra(architecture)) best = std::max(best, architecture);
  }
  if (best == 0) return {};
  return Target{&nvrtc, best, best / 10 != gpu / 10 || is_tegra(gpu)};
}

Target choose(int gpu) {
  // Never destroyed: another thread may be compiling at exit.
  static auto& loaded = *new std::map<std::string, Nvrtc>;
  const std::string advice = advice_for(gpu);
  std::optional<Target> best;
  const Nvrtc* last = nullptr;
  // What the process has loaded is tried first, and nothing is loaded after an exact match.
  for (std::vector<std::string> left = candidates(); !left.empty();) {
    try {
      const Library library(left, advice);
      std::erase(left, library.path());
      last = &loaded.try_emplace(library.path(), library).first->second;
    } catch (const DeviceError&) {
      if (last == nullptr) throw;
      break;
    }
    const std::optional<Target> found = best_of(*last, gpu);
    if (found && found->architecture == gpu) return *found;
    if (found && (!best || found->architecture > best->architecture)) best = found;
  }
  if (best) return *best;
  throw DeviceError(text(last->name(), " cannot compile for sm_", gpu, "; ", advice));
}

}  // namespace

std::string Target::name() const { return nvrtc->name(); }

std::string Target::option() const { return text(is_ptx ? "compute_" : "sm_", architecture); }

std::string Target::compile(const std::string& source) const {
  const std::string target = "-arch=" + option();
  const std::array options{target.c_str(), "--fmad=false", "--std=c++17", "--disable-warnings"};
  return nvrtc->compile(source, options, is_ptx ? nvrtc->ptx : nvrtc->cubin);
}

Target target_for(int gpu_architecture) {
  static auto& chosen = *new std::map<int, Target>;
  const std::scoped_lock lock(setup_mutex());
  if (!chosen.contains(gpu_architecture)) chosen[gpu_architecture] = choose(gpu_architecture);
  return chosen[gpu_architecture];
}

}  // namespace lanewise::cuda
