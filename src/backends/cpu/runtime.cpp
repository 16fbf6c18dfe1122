// The CPU as a device.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <mutex>
#include <utility>
#include <variant>

#include "backends/cpu/flat_interpreter.h"
#include "backends/cpu/grouped_interpreter.h"
#include "core/backend.h"
#include "core/float_mode.h"
#include "core/huge_pages.h"
#include "core/lock.h"
#include "core/text.h"
#include "core/threads.h"
#include "lanewise/error.h"

namespace lanewise {
namespace cpu {
namespace {

/// Compiled for each SIMD target when that is first used.
class Compiled : public Executable {
 public:
  using Either = std::variant<Routine, GroupedRoutine>;

  explicit Compiled(Program program) : program(std::move(program)) { chunk = kSumChunk; }

  const Either& routine(Target target) const {
    const auto index = static_cast<size_t>(target);
    if (!ready_[index].load(std::memory_order_acquire)) {
      const std::scoped_lock lock(setup_mutex());
      if (!ready_[index]) routines_[index] = compile(target);
      ready_[index].store(true, std::memory_order_release);
    }
    return routines_[index];
  }

  const Program program;

 private:
  Either compile(Target target) const {
    if (program.kind == Program::Kind::Grouped) return compile_grouped(program, target);
    return compile_lowered(lowered_for(target, program), target);
  }

  mutable std::array<Either, kTargetCount> routines_;
  mutable std::array<std::atomic<bool>, kTargetCount> ready_{};
};

const Compiled& compiled_of(const Launch& launch) {
  return *static_cast<const Compiled*>(launch.executable);
}

/// Roughly the elements of a launch, with an item's set-up counted as a few hundred.
uint64_t effort_of(const Program& program, const Launch& launch) {
  using Cut = Program::Cut;
  constexpr uint64_t kItemEffort = 256;
  uint64_t effort = launch.items * kItemEffort;
  const size_t item_size = program.item_words();
  for (size_t item = 0; program.kind != Program::Kind::Scalars && item < launch.items; ++item) {
    const uint64_t* const words = words_of(launch, item, item_size);
    effort += program.kind != Program::Kind::Grouped
                  ? words[Program::kCountWord]
                  : words[program.size_word(0)] * words[program.cut_word(Cut::Height)] *
                        words[program.cut_word(Cut::Planes)];
  }
  return effort;
}

template <class Interpreter, class Code>
void run(const Code& routine, const Launch& launch) {
  constexpr uint64_t kEffortPerThread = 1 << 15;
  constexpr uint64_t kLargerThanCache = 1 << 16;
  constexpr uint32_t kLongestTurn = 32;
  const uint64_t effort = effort_of(routine.program, launch);
  const uint64_t worthwhile = std::min<uint64_t>(effort / kEffortPerThread, launch.chunks);
  const auto threads =
      static_cast<uint32_t>(worthwhile < 2 ? 1 : std::min<uint64_t>(worthwhile, thread_count()));
  const uint32_t turn =
      threads == 1 ? launch.chunks : std::clamp(launch.chunks / (4 * threads), 1U, kLongestTurn);

  std::atomic<uint32_t> next = 0;
  std::atomic<uint32_t> done = 0;
  const auto work = [&] {
    try {
      const DefaultFloatMode float_mode;
      Interpreter interpreter(routine, launch, effort >= kLargerThanCache);
      for (uint32_t first = 0; (first = next.fetch_add(turn)) < launch.chunks;) {
        const uint32_t end = std::min(first + turn, launch.chunks);
        interpreter.run(first, end);
        done += end - first;
      }
    } catch (const std::bad_alloc&) {
      return;  // if it has taken no chunk, the other threads do its share
    }
  };
  run_together(static_cast<int>(threads) - 1, std::cref(work));
  if (done < launch.chunks) throw OutOfMemory("cpu: no memory for a kernel's registers");
}

class CpuRuntime : public Runtime {
 public:
  std::string description() const override {
    return text(get_simd_target(), ", ", get_num_threads(), " threads; this CPU can run ",
                join(simd_targets()));
  }
  bool converts(const CastSpec& spec, bool /*uncorrected*/) const override {
    return is_float16_nearest(spec) && cast_step(current_target(), spec) != nullptr;
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    constexpr size_t kAlignment = 64;
    void* memory =
        std::aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment);
    if (memory == nullptr) throw OutOfMemory(text("cpu: no memory for ", bytes, " bytes"));
    prefer_huge_pages(memory, bytes);
    return {memory, std::free};
  }
  void upload(void* to, const void* host, size_t bytes, Stream /*stream*/) override {
    std::memcpy(to, host, bytes);
  }
  void download(void* host, const void* from, size_t bytes, Stream /*stream*/) override {
    std::memcpy(host, from, bytes);
  }
  void synchronize(Stream /*stream*/) override {}

  // How a GPU's threads share the work would cost a kernel for every few lengths of a row. What is
  // left is still true of the items: one thread holds a resident unit, an element to a vector.
  void simplify(Walk& walk) const override {
    constexpr int kUsualBound = 1 << 14;
    const Units given = walk.units;
    const int bound = std::max(given.threads * given.vectors * walk.vector, kUsualBound);
    std::ranges::replace_if(
        walk.access, [](Access access) { return access != Access::Dense; }, Access::Gather);
    walk.vector = 1;
    walk.single = false;
    walk.units = {.extents = given.extents,
                  .vectors = bound,
                  .is_resident = given.is_resident,
                  .square_dimension = given.square_dimension};
  }

  std::shared_ptr<const Executable> compile(const Program& program) override {
    look_for_openmp();
    auto compiled = std::make_shared<Compiled>(program);
    compiled->routine(current_target());
    return compiled;
  }

  void submit(Stream /*stream*/, const Work& work) override {
    const size_t bytes = work.scratch_bytes;
    // Taken away meanwhile: a caller's pool may give this thread another call while it waits.
    std::vector<uint64_t>& kept = scratch();
    std::vector<uint64_t> memory = std::exchange(kept, {});
    if (memory.size() * sizeof(uint64_t) < bytes) memory.resize(bytes / sizeof(uint64_t) + 1);
    work.fill(reinterpret_cast<uintptr_t>(memory.data()));
    // The target may have changed, and a kernel that it refuses must be met before the first write.
    const Target target = current_target();
    for (const Launch& launch : work.launches) compiled_of(launch).routine(target);
    for (const Launch& launch : work.launches) {
      const Compiled::Either& routine = compiled_of(launch).routine(target);
      if (const auto* const flat = std::get_if<Routine>(&routine)) {
        run<FlatInterpreter>(*flat, launch);
      } else {
        run<GroupedInterpreter>(std::get<GroupedRoutine>(routine), launch);
      }
    }
    kept = std::move(memory);
  }
  size_t scratch_bytes() override { return scratch().capacity() * sizeof(uint64_t); }

 private:
  /// The calling thread is the CPU's stream.
  static std::vector<uint64_t>& scratch() {
    thread_local std::vector<uint64_t> memory;
    return memory;
  }
};

}  // namespace
}  // namespace cpu

extern const Backend kCpuBackend{
    "cpu", 1, [] { return 1; },
    [](int) -> std::unique_ptr<Runtime> { return std::make_unique<cpu::CpuRuntime>(); },
    [](const Program& program, std::string_view target) {
      if (!target.empty()) throw ValueError("cpu: one listing serves every target; name none");
      return cpu::listing(program);
    }};

}  // namespace lanewise
