// An NVIDIA GPU as a device, in its primary context.
#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <mutex>

#include "backends/cuda/api.h"
#include "backends/cuda/dialect.h"
#include "backends/cuda/memory.h"
#include "core/backend.h"
#include "core/lock.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace cuda {
namespace {

/// Makes a context current, and gives the caller's back at the end of the scope.
class Current {
 public:
  explicit Current(Handle context) {
    Handle found = nullptr;
    driver().current_context(&found);
    pushed_ = found != context && driver().push_context(context) == 0;
  }
  ~Current() {
    Handle popped = nullptr;
    if (pushed_) driver().pop_context(&popped);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  bool pushed_;
};

struct Compiled : Executable {
  Source source;
  Handle function = nullptr;
};

const Compiled& compiled(const Launch& launch) {
  return *static_cast<const Compiled*>(launch.executable);
}

Address address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

int open_device(int index) {
  int device = 0;
  check(driver().device(&device, index), "opening the device");
  return device;
}

class CudaRuntime : public Runtime {
 public:
  explicit CudaRuntime(int index)
      : device_(open_device(index)),
        architecture_(10 * attribute(kMajor) + attribute(kMinor)),
        memory_(attribute(kMemoryPools) != 0) {
    check(driver().retain_context(&context_, device_), "opening the device");
  }

  std::string description() const override {
    std::array<char, 256> name{};
    size_t bytes = 0;
    driver().device_name(name.data(), name.size(), device_);
    driver().device_memory(&bytes, device_);
    return text(name.data(), ", sm_", architecture_, ", ", bytes >> 30, " GiB, ", compiler_name());
  }

  bool converts(const CastSpec& spec, bool uncorrected) const override {
    return cuda::converts(spec, uncorrected, architecture_);
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const Current current(context_);
    const RelaxedCapture relaxed;
    Address address = 0;
    check(driver().allocate(&address, bytes), text("allocating ", bytes, " bytes").c_str());
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<void*>(address), [context = context_](void* memory) {
              const Current current(context);
              const RelaxedCapture relaxed;
              driver().free(address_of(memory));  // waits for the work that uses it
            }};
  }

  void upload(void* to, const void* host, size_t bytes, Stream stream) override {
    const Current current(context_);
    check(driver().upload(address_of(to), host, bytes, stream.handle), "copying to the device");
    synchronize(stream);
  }

  void download(void* host, const void* from, size_t bytes, Stream stream) override {
    const Current current(context_);
    check(driver().download(host, address_of(from), bytes, stream.handle), "copying to the host");
    synchronize(stream);
  }

  void synchronize(Stream stream) override {
    const Current current(context_);
    check(driver().synchronize(stream.handle), "waiting for the stream");
  }

  std::shared_ptr<const Executable> compile(const Program& program) override {
    Source source = print(program, dialect(architecture_));
    {
      const std::scoped_lock lock(setup_mutex());
      const auto known = by_source_.find(source.text);
      if (known != by_source_.end()) return known->second;
    }
    const std::string image = cuda::compile(source.text, architecture_);
    const Current current(context_);
    const RelaxedCapture relaxed;
    auto kernel = std::make_shared<Compiled>();
    Handle module = nullptr;
    check(driver().load_module(&module, image.data()), "loading a kernel");
    check(driver().find_function(&kernel->function, module, "run"), "loading a kernel");
    kernel->chunk = source.chunk;
    kernel->source = std::move(source);
    const std::scoped_lock lock(setup_mutex());
    return by_source_.try_emplace(kernel->source.text, kernel).first->second;
  }

  void submit(Stream stream, const Work& work) override {
    const Current current(context_);
    size_t table_words = 0;
    for (const Launch& launch : work.launches) {
      table_words += compiled(launch).source.inline_table ? 0 : launch.table.size();
    }
    if (table_words == 0 && work.scratch_bytes == 0) {
      work.fill(0);
      return launch_all(work.launches, 0, stream.handle);
    }

    const std::scoped_lock lock(mutex_);
    const RelaxedCapture relaxed;
    const Handle graph = capturing_graph(stream.handle);
    const size_t scratch_bytes = (work.scratch_bytes + 15) / 16 * 16;
    const size_t bytes = scratch_bytes + table_words * sizeof(uint64_t);
    const Address scratch = graph != nullptr ? memory_.for_graph(graph, bytes)
                                             : memory_.for_stream(stream.handle, bytes);
    work.fill(scratch);
    if (table_words > 0) {
      auto next = memory_.stage(table_words).begin();
      for (const Launch& launch : work.launches) {
        if (!compiled(launch).source.inline_table) next = std::ranges::copy(launch.table, next).out;
      }
      memory_.upload(scratch + scratch_bytes, table_words, stream.handle, graph != nullptr);
    }
    launch_all(work.launches, scratch + scratch_bytes, stream.handle);
  }

  size_t scratch_bytes() override {
    const std::scoped_lock lock(mutex_);
    return memory_.device_bytes();
  }

 private:
  enum Attribute : uint8_t { kMajor = 75, kMinor = 76, kMemoryPools = 115 };

  int attribute(Attribute which) const {
    int value = 0;
    check(driver().device_attribute(&value, which, device_), "querying the device");
    return value;
  }

  static Handle capturing_graph(Handle stream) {
    int status = 0;
    Handle graph = nullptr;
    check(driver().capture_info(stream, &status, nullptr, &graph, nullptr, nullptr),
          "querying the stream");
    return status != 0 ? graph : nullptr;
  }

  /// The tables that are not inline lie one after another at `tables`.
  static void launch_all(std::span<const Launch> launches, Address tables, Handle stream) {
    for (const Launch& launch : launches) {
      const Compiled& kernel = compiled(launch);
      const std::array<uint64_t, 2> remote{tables, launch.rows};
      void* arguments =
          const_cast<uint64_t*>(kernel.source.inline_table ? launch.table.data() : remote.data());
      tables += kernel.source.inline_table ? 0 : launch.table.size_bytes();
      check(driver().launch(kernel.function, kernel.source.workgroups(launch.chunks), 1, 1,
                            kThreads, 1, 1, 0, stream, &arguments, nullptr),
            "launching a kernel");
    }
  }

  int device_;
  int architecture_;
  Handle context_ = nullptr;
  std::map<std::string_view, std::shared_ptr<const Compiled>> by_source_;
  std::mutex mutex_;
  CallMemory memory_;
};

int count() {
  int devices = 0;
  check(driver().device_count(&devices), "counting the devices");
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
