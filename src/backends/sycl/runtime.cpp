// A SYCL device, on the caller's queue or on one of its own.
#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "backends/compiled.h"
#include "backends/sycl/api.h"
#include "backends/sycl/dialect.h"
#include "backends/sycl/memory.h"
#include "core/lock.h"
#include "core/text.h"
#include "lanewise/error.h"
#include "lanewise/sycl.h"

namespace lanewise {
namespace sycl {
namespace {

using Kernels = KernelCache<std::unique_ptr<const Function>>;

uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

class SyclRuntime : public Runtime {
 public:
  explicit SyclRuntime(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {
    flaws_ = probe(*this, driver_->has_float64());
    on_device_.trim();
    pinned_.trim();
  }

  std::string description() const override {
    return text(driver_->description(), flaws_.has_float64 ? "; " : ", no float64; ",
                describe(flaws_));
  }

  bool is_software() const override { return driver_->is_cpu(); }
  const Flaws* flaws() const override { return &flaws_; }

  bool converts(const CastSpec& spec, bool uncorrected) const override {
    return uncorrected && has_conversion(spec);
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    return {driver_->allocate(bytes, Place::Device), [this](void* memory) {
              try {
                wait_for_every_call();
              } catch (const std::exception&) {
                return;  // what may still be in use is not freed
              }
              driver_->free(memory);
            }};
  }

  void upload(void* to, const void* host, size_t bytes, Stream stream) override {
    copy(Copy{to, host, bytes}, stream);
  }

  void download(void* host, const void* from, size_t bytes, Stream stream) override {
    copy(Copy{host, from, bytes}, stream);
  }

  void synchronize(Stream stream) override {
    if (driver_->identify(stream).id == 0) wait_for_every_call();
    driver_->synchronize(stream);
  }

  std::shared_ptr<const Executable> compile(const Program& program) override {
    return kernels_.find_or_build(
        source_for(program, flaws_, driver_->is_cpu()),
        [&](const std::string& source) { return driver_->build(source); });
  }

  void submit(Stream stream, const Work& work) override {
    const Queue queue = driver_->identify(stream);
    const CallLayout needed(work);

    const std::scoped_lock lock(mutex_);
    std::vector<Pool::Block*> borrowed;
    const auto take = [&](Pool& pool, size_t wanted) -> std::byte* {
      if (wanted == 0) return nullptr;
      if (queue.is_recording) return pool.give(wanted);
      return borrowed.emplace_back(&pool.lend(wanted, queue.id))->memory.get();
    };
    std::byte* const scratch = take(on_device_, needed.bytes());
    std::byte* const staged = take(pinned_, needed.table_bytes);
    work.fill(address_of(scratch));
    gather_tables(work.launches, staged);

    std::byte* table = scratch + needed.tables_at;
    std::vector<Command> commands;
    if (needed.table_bytes > 0) commands.emplace_back(Copy{table, staged, needed.table_bytes});
    std::vector<std::array<uint64_t, 2>> remote(work.launches.size());
    for (size_t k = 0; const Launch& launch : work.launches) {
      const Source& source = source_of(launch);
      remote[k] = {address_of(table), launch.items};
      commands.emplace_back(Run{Kernels::code_of(launch).get(), source.workgroups(launch.chunks),
                                kWorkgroup, source.inline_table ? launch.table : remote[k]});
      table += uploaded_bytes(launch);
      ++k;
    }
    const Event done = enqueue(stream, queue, commands);
    for (Pool::Block* block : borrowed) {
      block->queue = queue.id;
      block->last_use = done;
    }
  }

  size_t scratch_bytes() override {
    const std::scoped_lock lock(mutex_);
    return on_device_.bytes();
  }

 private:
  /// Work on the device's own queue takes turns with our work on all others, as on CUDA's default
  /// stream: a tensor may pass between calls with a stream and calls without.
  Event enqueue(Stream stream, Queue queue, std::span<const Command> commands) {
    if (queue.is_recording) return driver_->submit(stream, commands, {});
    std::erase_if(last_calls_, [&](const auto& last) {
      return last.first != queue.id && last.second->has_come();
    });
    std::vector<Event> after;
    // The same id may also be that of a queue which was destroyed while it still had work.
    for (const auto& [id, event] : last_calls_) {
      if (id == 0 ? queue.id != 0 : queue.id == 0 || queue.id == id) after.push_back(event);
    }
    return last_calls_[queue.id] = driver_->submit(stream, commands, after);
  }

  void copy(const Command& command, Stream stream) {
    const Queue queue = driver_->identify(stream);
    if (queue.is_recording) throw ValueError("sycl: a graph cannot record a copy between devices");
    std::unique_lock lock(mutex_);
    const Event done = enqueue(stream, queue, {&command, 1});
    lock.unlock();
    done->wait();
  }

  void wait_for_every_call() {
    std::unique_lock lock(mutex_);
    const std::map<size_t, Event> calls = last_calls_;
    lock.unlock();
    for (const auto& [id, event] : calls) event->wait();
  }

  std::unique_ptr<Driver> driver_;
  Flaws flaws_;
  Kernels kernels_;
  std::mutex mutex_;
  Pool on_device_{*driver_, Place::Device};
  Pool pinned_{*driver_, Place::Pinned};
  /// By queue.
  std::map<size_t, Event> last_calls_;
};

std::string emit(const Program& program, std::string_view target) {
  if (!target.empty()) {
    throw ValueError(text("sycl: target is '", target, "', but one source serves every device"));
  }
  return source_for(program).text;
}

}  // namespace
}  // namespace sycl

extern const Backend kSyclBackend{
    "sycl", 14, sycl::count_devices,
    [](int index) -> std::unique_ptr<Runtime> {
      return std::make_unique<sycl::SyclRuntime>(sycl::module().open(index));
    },
    sycl::emit};

Device sycl_device(Stream queue) {
  if (queue.handle == nullptr) throw ValueError("sycl_device: queue is null");
  if (const std::optional<int> index = sycl::module().index_of(queue)) {
    return Device(text("sycl:", *index));
  }
  static std::vector<std::pair<const sycl::Driver*, Device>> adopted;
  const std::scoped_lock lock(setup_mutex());
  for (const auto& [driver, device] : adopted) {
    if (driver->serves(queue)) return device;
  }
  std::unique_ptr<sycl::Driver> owned = sycl::module().adopt(queue);
  const sycl::Driver* const driver = owned.get();
  const Device device =
      add_device(kSyclBackend, std::make_unique<sycl::SyclRuntime>(std::move(owned)));
  return adopted.emplace_back(driver, device).second;
}

}  // namespace lanewise
