// The one source that sees SYCL's headers, which are slow to compile. Any C++ compiler builds it,
// since the kernels arrive as text.
#include <CL/cl.h>
#include <dlfcn.h>

#include <algorithm>
#include <fstream>
#include <sycl/backend.hpp>
#include <sycl/ext/oneapi/experimental/raw_kernel_arg.hpp>
#include <sycl/kernel_bundle.hpp>
#include <sycl/properties/queue_properties.hpp>
#include <sycl/queue.hpp>
#include <sycl/usm.hpp>

#include "backends/disk_cache.h"
#include "backends/sycl/api.h"
#include "core/library.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::sycl {
namespace {

namespace sy = ::sycl;
namespace ext = sy::ext::oneapi::experimental;
namespace info = sy::info::device;

template <class Action>
auto checked(const char* doing, const Action& action) {
  try {
    return action();
  } catch (const sy::exception& error) {
    const std::string message = text("sycl: ", doing, " failed: ", error.what());
    if (error.code() == sy::errc::memory_allocation) throw OutOfMemory(message);
    throw DeviceError(message);
  }
}

struct SyclFunction : Function {
  explicit SyclFunction(sy::kernel kernel) : kernel(std::move(kernel)) {}
  sy::kernel kernel;
};

struct SyclEvent : Completion {
  explicit SyclEvent(sy::event event) : event(std::move(event)) {}

  bool has_come() const override {
    return checked("querying an event", [&] {
      return event.get_info<sy::info::event::command_execution_status>() ==
             sy::info::event_command_status::complete;
    });
  }
  void wait() const override {
    checked("waiting for an earlier call", [&] { event.wait(); });
  }

  mutable sy::event event;
};

const Library& opencl() {
  static const Library library({"libOpenCL.so.1"}, "install an OpenCL loader");
  return library;
}

template <class Signature>
Signature* opencl_function(const char* name) {
  Signature* function = nullptr;
  opencl().bind(function, name);
  return function;
}
#define OPENCL(name) opencl_function<decltype(name)>(#name)

/// Virtual machines give one name to processors with different instructions.
std::string host_features() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) return line;
  }
  return "";
}

/// An OpenCL driver is its own compiler.
DiskCache cache_for(const sy::device& device, const std::string& options) {
  const sy::platform platform = device.get_platform();
  std::string identity = join(
      std::array{platform.get_info<sy::info::platform::name>(),
                 platform.get_info<sy::info::platform::version>(), device.get_info<info::name>(),
                 device.get_info<info::version>(), device.get_info<info::driver_version>(),
                 device.is_cpu() ? host_features() : "", options},
      "\n");
  identity += stamps_of_loaded("libigc");  // the compiler for Intel's GPUs, a package of its own
  // Intel's CPU runtime also takes its settings from a file.
  for (const std::string& runtime : loaded_libraries("libintelocl")) {
    identity += stamp_of(runtime);
    const std::string settings = runtime.substr(0, runtime.rfind('/') + 1) + "cl.cfg";
    if (std::ifstream(settings)) identity += stamp_of(settings);
  }
  return {identity, {"CL_CONFIG_", "VOLCANO_", "IGC_", "NEO", "Override", "POCL_"}};
}

/// Builds for one device through OpenCL itself, which gives a program's binary and takes it back.
class OpenclBuilder {
 public:
  // Each handle comes with a reference of its own. Those to root devices are not counted.
  OpenclBuilder(const sy::queue& queue, std::string options)
      : context_(queue.get_context()),
        native_context_(sy::get_native<sy::backend::opencl>(context_), OPENCL(clReleaseContext)),
        device_(sy::get_native<sy::backend::opencl>(queue.get_device())),
        options_(std::move(options)),
        cache_(cache_for(queue.get_device(), options_)) {}

  sy::kernel build(const std::string& source) const {
    if (const std::optional<std::string> binary = cache_.find(source)) {
      // A driver may refuse a binary, and then the source serves.
      cl_int status = CL_SUCCESS;
      const Program program = from_binary(*binary, status);
      if (const std::optional<sy::kernel> kernel = finish(program, status)) return *kernel;
    }
    const char* characters = source.c_str();
    cl_int status = CL_SUCCESS;
    const Program program(
        OPENCL(clCreateProgramWithSource)(native_context_.get(), 1, &characters, nullptr, &status),
        OPENCL(clReleaseProgram));
    const std::optional<sy::kernel> kernel = finish(program, status);
    if (!kernel) {
      throw DeviceError(
          text("sycl: OpenCL refused a kernel (error ", status, "): ", log_of(program).c_str()));
    }
    if (cache_.is_on()) {
      if (const std::string binary = binary_of(program); !binary.empty())
        cache_.store(source, binary);
    }
    return *kernel;
  }

 private:
  using Program = std::unique_ptr<_cl_program, decltype(&clReleaseProgram)>;

  Program from_binary(const std::string& binary, cl_int& status) const {
    const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
    const size_t size = binary.size();
    return {OPENCL(clCreateProgramWithBinary)(native_context_.get(), 1, &device_, &size, &bytes,
                                              nullptr, &status),
            OPENCL(clReleaseProgram)};
  }

  /// `status` is that of the program's creation, and then of whatever failed.
  std::optional<sy::kernel> finish(const Program& program, cl_int& status) const {
    if (status != CL_SUCCESS) return {};
    status = OPENCL(clBuildProgram)(program.get(), 1, &device_, options_.c_str(), nullptr, nullptr);
    if (status != CL_SUCCESS) return {};
    const std::unique_ptr<_cl_kernel, decltype(&clReleaseKernel)> kernel(
        OPENCL(clCreateKernel)(program.get(), "run", &status), OPENCL(clReleaseKernel));
    if (!kernel) return {};
    return sy::make_kernel<sy::backend::opencl>(kernel.get(), context_);
  }

  template <class Element>
  static std::vector<Element> list_of(const Program& program, cl_program_info what) {
    size_t bytes = 0;
    OPENCL(clGetProgramInfo)(program.get(), what, 0, nullptr, &bytes);
    std::vector<Element> list(bytes / sizeof(Element));
    OPENCL(clGetProgramInfo)(program.get(), what, bytes, list.data(), nullptr);
    return list;
  }

  /// Empty if the driver gives none. A program has one for each device of its context.
  std::string binary_of(const Program& program) const {
    const auto devices = list_of<cl_device_id>(program, CL_PROGRAM_DEVICES);
    const auto sizes = list_of<size_t>(program, CL_PROGRAM_BINARY_SIZES);
    const size_t ours = std::ranges::find(devices, device_) - devices.begin();
    if (ours == devices.size() || sizes.size() != devices.size()) return "";
    std::vector<std::string> binaries(sizes.size());
    std::vector<char*> places;
    for (size_t k = 0; k < sizes.size(); ++k) {
      binaries[k].resize(sizes[k]);
      places.push_back(binaries[k].data());
    }
    const cl_int status =
        OPENCL(clGetProgramInfo)(program.get(), CL_PROGRAM_BINARIES, places.size() * sizeof(char*),
                                 static_cast<void*>(places.data()), nullptr);
    return status == CL_SUCCESS ? binaries[ours] : "";
  }

  std::string log_of(const Program& program) const {
    const auto get_info = OPENCL(clGetProgramBuildInfo);
    size_t size = 0;
    get_info(program.get(), device_, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
    std::string log(size, '\0');
    get_info(program.get(), device_, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
    return log;
  }

  sy::context context_;
  std::shared_ptr<_cl_context> native_context_;
  cl_device_id device_;
  std::string options_;
  DiskCache cache_;
};
#undef OPENCL

std::string options_for(const sy::device& device) {
  // A device that does not offer the option may refuse it.
  const bool rounds = std::ranges::count(device.get_info<info::single_fp_config>(),
                                         sy::info::fp_config::correctly_rounded_divide_sqrt) > 0;
  return rounds ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
}

sy::kernel build_with_kernel_compiler(const sy::queue& queue, const std::string& source,
                                      const std::string& options) {
  auto bundle = ext::create_kernel_bundle_from_source(queue.get_context(),
                                                      ext::source_language::opencl, source);
  return ext::build(bundle, {queue.get_device()}, ext::properties{ext::build_options(options)})
      .ext_oneapi_get_kernel("run");
}

void record(sy::handler& handler, const Command& command) {
  if (const Copy* copy = std::get_if<Copy>(&command)) {
    return handler.memcpy(copy->to, copy->from, copy->bytes);
  }
  const Run& run = std::get<Run>(command);
  handler.set_arg(0, ext::raw_kernel_arg(run.argument.data(), run.argument.size_bytes()));
  handler.parallel_for(sy::nd_range<1>(run.workgroups * run.threads, run.threads),
                       static_cast<const SyclFunction*>(run.function)->kernel);
}

/// The default handler would end the process.
void rethrow(const sy::exception_list& errors) {
  if (errors.size() > 0) std::rethrow_exception(*errors.begin());
}

sy::queue& callers(Stream stream) { return *static_cast<sy::queue*>(stream.handle); }

sy::context default_context(const sy::device& device) {
  return device.get_platform().khr_get_default_context();
}

class SyclDriver : public Driver {
 public:
  SyclDriver(const sy::device& device, const sy::context& context)
      : device_(device), own_(context, device, rethrow, sy::property::queue::in_order()) {
    if (is_opencl()) opencl_.emplace(own_, options_for(device));
  }

  std::string description() const override {
    const std::string name = device_.get_info<info::name>();
    return text(name.substr(0, name.find_last_not_of(' ') + 1),
                device_.is_cpu() ? ", on the CPU, " : ", ", is_opencl() ? "OpenCL " : "Level Zero ",
                device_.get_info<info::driver_version>(), ", ",
                device_.get_info<info::global_mem_size>() >> 30, " GiB");
  }

  bool has_float64() const override { return device_.has(sy::aspect::fp64); }
  bool is_cpu() const override { return device_.is_cpu(); }

  void* allocate(size_t bytes, Place place) override {
    void* const memory = checked("allocating memory", [&] {
      constexpr size_t kAlignment = 256;
      return sy::aligned_alloc(
          kAlignment, bytes, own_,
          place == Place::Device ? sy::usm::alloc::device : sy::usm::alloc::host);
    });
    if (memory == nullptr) throw OutOfMemory(text("sycl: allocating ", bytes, " bytes failed"));
    return memory;
  }

  void free(void* memory) noexcept override {
    try {
      sy::free(memory, own_);
    } catch (const sy::exception&) {
      return;  // the device is lost, and its memory with it
    }
  }

  std::unique_ptr<const Function> build(const std::string& source) override {
    return checked("compiling a kernel", [&] {
      return std::make_unique<SyclFunction>(
          opencl_ ? opencl_->build(source)
                  : build_with_kernel_compiler(own_, source, options_for(device_)));
    });
  }

  bool serves(Stream queue) const override {
    return callers(queue).get_device() == device_ &&
           callers(queue).get_context() == own_.get_context();
  }

  Queue identify(Stream stream) const override {
    if (stream.handle == nullptr) return {};
    const sy::queue& queue = callers(stream);
    if (!serves(stream)) {
      throw ValueError(text("sycl: stream is a queue of another ",
                            queue.get_device() == device_ ? "context" : "device",
                            " than the tensors'; sycl_device(stream) is the device for it"));
    }
    return {std::hash<sy::queue>()(queue) + 1,
            queue.ext_oneapi_get_state() == ext::queue_state::recording};
  }

  Event submit(Stream stream, std::span<const Command> commands,
               std::span<const Event> after) override {
    return checked("submitting work", [&] {
      sy::queue& queue = queue_of(stream);
      std::vector<sy::event> before;
      for (const Event& each : after) before.push_back(static_cast<const SyclEvent&>(*each).event);
      if (!queue.is_in_order()) before.push_back(queue.ext_oneapi_submit_barrier());
      for (const Command& command : commands) {
        before = {queue.submit([&](sy::handler& handler) {
          handler.depends_on(before);
          record(handler, command);
        })};
      }
      if (!queue.is_in_order()) queue.ext_oneapi_submit_barrier();
      return std::make_shared<SyclEvent>(before.back());
    });
  }

  void synchronize(Stream stream) override {
    // The errors of a caller's queue belong to its own handler.
    checked("waiting for the queue",
            [&] { stream.handle == nullptr ? own_.wait_and_throw() : queue_of(stream).wait(); });
  }

 private:
  bool is_opencl() const { return device_.get_backend() == sy::backend::opencl; }
  sy::queue& queue_of(Stream stream) { return stream.handle == nullptr ? own_ : callers(stream); }

  sy::device device_;
  sy::queue own_;
  std::optional<OpenclBuilder> opencl_;
};

std::string obstacle(sy::device device) {
  const std::string name = device.get_info<info::name>();
  if (!device.has(sy::aspect::usm_device_allocations) ||
      !device.has(sy::aspect::usm_host_allocations)) {
    return name + " has no unified shared memory; update its driver";
  }
  if (device.get_backend() == sy::backend::opencl ||
      device.ext_oneapi_can_build(ext::source_language::opencl)) {
    return "";
  }
  return name + " has no compiler of OpenCL C; for an Intel GPU install ocloc";
}

std::vector<std::string> obstacles() {
  return checked("listing the devices", [] {
    std::vector<std::string> found;
    for (const sy::device& device : sy::device::get_devices()) found.push_back(obstacle(device));
    return found;
  });
}

std::unique_ptr<Driver> open(int index) {
  return checked("opening the device", [&] {
    const sy::device device = sy::device::get_devices().at(index);
    return std::make_unique<SyclDriver>(device, default_context(device));
  });
}

std::optional<int> index_of(Stream queue) {
  return checked("listing the devices", [&]() -> std::optional<int> {
    const std::vector<sy::device> all = sy::device::get_devices();
    const auto found = std::ranges::find(all, callers(queue).get_device());
    if (found == all.end() || callers(queue).get_context() != default_context(*found)) return {};
    return found - all.begin();
  });
}

std::unique_ptr<Driver> adopt(Stream queue) {
  return checked("opening the device", [&] {
    const sy::device device = callers(queue).get_device();
    if (const std::string why = obstacle(device); !why.empty()) throw DeviceError("sycl: " + why);
    return std::make_unique<SyclDriver>(device, callers(queue).get_context());
  });
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Module* lanewise_sycl_module() {
  // PyPI's OpenCL loader cannot find Intel's math libraries by itself. This one brings them.
  dlopen("libur_loader.so.0", RTLD_NOW);
  static constexpr Module kModule{obstacles, open, index_of, adopt};
  return &kModule;
}

}  // namespace lanewise::sycl
