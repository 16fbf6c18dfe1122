#include "backends/cuda_hip/runtime.h"

#include <algorithm>
#include <array>

#include "core/text.h"

namespace lanewise::cuda_hip {
namespace {

Address address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace

/// Makes a device current, and gives the caller's back at the end of the scope.
class Gpu::Current {
 public:
  explicit Current(const Gpu& gpu) : gpu_(gpu), entered_(gpu.enter()) {}
  ~Current() {
    if (entered_ != kAlreadyCurrent) gpu_.leave(entered_);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  const Gpu& gpu_;
  int entered_;
};

Gpu::Gpu(const Driver& driver, int index, uint32_t max_workgroups)
    : driver_(driver), max_workgroups_(max_workgroups), memory_(driver) {
  driver_.check(driver_.device(&device_, index), "opening the device");
}

int Gpu::attribute(int which) const {
  int value = 0;
  driver_.check(driver_.device_attribute(&value, which, device_), "querying the device");
  return value;
}

std::string Gpu::describe(std::string_view kind) const {
  std::array<char, 256> name{};
  size_t bytes = 0;
  driver_.device_name(name.data(), name.size(), device_);
  driver_.device_memory(&bytes, device_);
  return text(name.data(), ", ", kind, ", ", bytes >> 30, " GiB");
}

std::shared_ptr<void> Gpu::allocate(size_t bytes) {
  const Current current(*this);
  const RelaxedCapture relaxed(driver_);
  Address address = 0;
  driver_.check(driver_.allocate(&address, bytes), text("allocating ", bytes, " bytes").c_str());
  return {reinterpret_cast<void*>(address), [this](void* memory) {
            const Current current(*this);
            const RelaxedCapture relaxed(driver_);
            driver_.free(address_of(memory));  // waits for the work that uses it
          }};
}

void Gpu::upload(void* to, const void* host, size_t bytes, Stream stream) {
  const Current current(*this);
  driver_.check(driver_.upload(address_of(to), host, bytes, stream.handle),
                "copying to the device");
  synchronize(stream);
}

void Gpu::download(void* host, const void* from, size_t bytes, Stream stream) {
  const Current current(*this);
  driver_.check(driver_.download(host, address_of(from), bytes, stream.handle),
                "copying to the host");
  synchronize(stream);
}

void Gpu::synchronize(Stream stream) {
  const Current current(*this);
  driver_.check(driver_.synchronize(stream.handle), "waiting for the stream");
}

std::shared_ptr<const Executable> Gpu::compile(const Program& program) {
  return kernels_.find_or_build(print(program, dialect()), [this](const std::string& source) {
    const std::string image = build(source);
    const Current current(*this);
    const RelaxedCapture relaxed(driver_);
    Handle module = nullptr;
    Handle function = nullptr;
    driver_.check(driver_.load_module(&module, image.data()), "loading a kernel");
    driver_.check(driver_.find_function(&function, module, "run"), "loading a kernel");
    return function;
  });
}

void Gpu::submit(Stream stream, const Work& work) {
  const Current current(*this);
  const CallLayout layout(work);
  if (layout.bytes() == 0) {
    work.fill(0);
    return launch_all(work.launches, 0, stream.handle);
  }

  const std::scoped_lock lock(mutex_);
  const RelaxedCapture relaxed(driver_);
  const Handle graph = capturing_graph(stream.handle);
  const bool keeps_tables = graph == nullptr && layout.table_bytes > 0 &&
                            layout.table_bytes <= CallMemory::kMostKeptBytes;
  const size_t bytes = keeps_tables ? work.scratch_bytes : layout.bytes();
  const Address scratch =
      graph != nullptr ? memory_.for_graph(graph, bytes) : memory_.for_stream(stream.handle, bytes);
  work.fill(scratch);
  Address tables = scratch + layout.tables_at;
  if (keeps_tables) {
    tables = memory_.keep(work.launches, layout.table_bytes, stream.handle);
  } else if (layout.table_bytes > 0) {
    memory_.upload(tables, work.launches, layout.table_bytes, stream.handle, graph != nullptr);
  }
  launch_all(work.launches, tables, stream.handle);
}

size_t Gpu::scratch_bytes() {
  const std::scoped_lock lock(mutex_);
  return memory_.device_bytes();
}

Handle Gpu::capturing_graph(Handle stream) const {
  int status = 0;
  Handle graph = nullptr;
  driver_.check(driver_.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr),
                "querying the stream");
  return status != 0 ? graph : nullptr;
}

// The tables that are not inline lie one after another at `tables`.
void Gpu::launch_all(std::span<const Launch> launches, Address tables, Handle stream) const {
  for (const Launch& launch : launches) {
    const Source& source = source_of(launch);
    const Handle function = KernelCache<Handle>::code_of(launch);
    const std::array<uint64_t, 2> remote{tables, launch.items};
    tables += uploaded_bytes(launch);
    const uint64_t* table = source.inline_table ? launch.table.data() : remote.data();
    const uint32_t workgroups = source.workgroups(launch.chunks);
    for (uint32_t first = 0; first < workgroups; first += max_workgroups_) {
      std::array<void*, 2> arguments{const_cast<uint64_t*>(table), &first};
      driver_.check(driver_.launch(function, std::min(workgroups - first, max_workgroups_), 1, 1,
                                   kWorkgroup, 1, 1, 0, stream, arguments.data(), nullptr),
                    "launching a kernel");
    }
  }
}

}  // namespace lanewise::cuda_hip
