#include "backends/cuda_hip/runtime.h"

#include <algorithm>
#include <array>

#include "core/lock.h"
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

struct Gpu::Compiled : Executable {
  Source source;
  Handle function = nullptr;
};

const Gpu::Compiled& Gpu::compiled(const Launch& launch) {
  return *static_cast<const Compiled*>(launch.executable);
}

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
  Source source = print(program, dialect());
  {
    const std::scoped_lock lock(setup_mutex());
    const auto known = by_source_.find(source.text);
    if (known != by_source_.end()) return known->second;
  }
  auto kernel = std::make_shared<Compiled>();
  const std::string image = build(source.text);
  const Current current(*this);
  const RelaxedCapture relaxed(driver_);
  Handle module = nullptr;
  driver_.check(driver_.load_module(&module, image.data()), "loading a kernel");
  driver_.check(driver_.find_function(&kernel->function, module, "run"), "loading a kernel");
  kernel->chunk = source.chunk;
  kernel->source = std::move(source);
  const std::scoped_lock lock(setup_mutex());
  return by_source_.try_emplace(kernel->source.text, kernel).first->second;
}

void Gpu::submit(Stream stream, const Work& work) {
  const Current current(*this);
  size_t table_words = 0;
  for (const Launch& launch : work.launches) {
    table_words += compiled(launch).source.inline_table ? 0 : launch.table.size();
  }
  if (table_words == 0 && work.scratch_bytes == 0) {
    work.fill(0);
    return launch_all(work.launches, 0, stream.handle);
  }

  const std::scoped_lock lock(mutex_);
  const RelaxedCapture relaxed(driver_);
  const Handle graph = capturing_graph(stream.handle);
  const size_t scratch_bytes = (work.scratch_bytes + 15) / 16 * 16;
  const size_t bytes = scratch_bytes + table_words * sizeof(uint64_t);
  const Address scratch =
      graph != nullptr ? memory_.for_graph(graph, bytes) : memory_.for_stream(stream.handle, bytes);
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
    const Compiled& kernel = compiled(launch);
    const std::array<uint64_t, 2> remote{tables, launch.rows};
    tables += kernel.source.inline_table ? 0 : launch.table.size_bytes();
    const uint64_t* table = kernel.source.inline_table ? launch.table.data() : remote.data();
    const uint32_t workgroups = kernel.source.workgroups(launch.chunks);
    for (uint32_t first = 0; first < workgroups; first += max_workgroups_) {
      std::array<void*, 2> arguments{const_cast<uint64_t*>(table), &first};
      driver_.check(driver_.launch(kernel.function, std::min(workgroups - first, max_workgroups_),
                                   1, 1, kThreads, 1, 1, 0, stream, arguments.data(), nullptr),
                    "launching a kernel");
    }
  }
}

}  // namespace lanewise::cuda_hip
