#undef _FORTIFY_SOURCE  // its longjmp refuses another stack
#include "kernel.h"

#include <dlfcn.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <csetjmp>
#include <cstdio>
#include <fstream>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

namespace stand_in {
namespace {

const char* first_fault = nullptr;

/// A thread of a threadgroup, on a stack of its own so that it can wait at a barrier.
class Fiber {
 public:
  static inline std::function<void(uint32_t thread)> body;

  explicit Fiber(uint32_t thread) : thread_(thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack_.get(), 0, kStackBytes};
    makecontext(&context, loop, 0);
    running = this;
    if (_setjmp(scheduler) == 0) setcontext(&context);
  }

  /// Runs to the next barrier, or to the body's end: then it gives true.
  bool resume() {
    running = this;
    if (_setjmp(scheduler) == 0) _longjmp(place_, 1);
    return ended_;
  }

  // Unlike swapcontext, these jumps make no system call.
  static void yield() {
    if (_setjmp(running->place_) == 0) _longjmp(scheduler, 1);
  }

 private:
  static void loop() {
    for (;;) {
      yield();
      running->ended_ = false;
      body(running->thread_);
      running->ended_ = true;
    }
  }

  /// Unoptimized, a second gradient's kernel can take 200 KB. Pages that are not used cost nothing.
  static constexpr size_t kStackBytes = 1 << 21;
  static inline Fiber* running = nullptr;
  static inline std::jmp_buf scheduler;

  uint32_t thread_;
  bool ended_ = false;
  std::jmp_buf place_{};
  std::unique_ptr<char[]> stack_ = std::make_unique_for_overwrite<char[]>(kStackBytes);
};

void run_fibers(uint32_t threads) {
  static auto& fibers = *new std::vector<Fiber*>;
  while (fibers.size() < threads) fibers.push_back(new Fiber(fibers.size()));
  for (uint32_t ended = 0; ended < threads;) {
    ended = 0;
    for (uint32_t thread = threads; thread-- > 0;) ended += fibers[thread]->resume() ? 1 : 0;
    require(ended == 0 || ended == threads, "only a part of a threadgroup reached a barrier");
  }
}

/// The kernel's arguments, by the attributes of its parameters.
std::string arguments_of(const std::string& source) {
  std::string arguments;
  const size_t start = source.find("\nvoid ");
  const std::string parameters = source.substr(start, source.find('{', start) - start);
  for (size_t at = 0; (at = parameters.find("[[", at)) != std::string::npos;) {
    const std::string attribute = parameters.substr(at += 2);
    arguments += arguments.empty() ? "" : ", ";
    if (attribute.starts_with("buffer(")) {
      arguments +=
          "StandInBinding{bindings[" + std::to_string(std::stoi(attribute.substr(7))) + "]}";
    } else {
      arguments += attribute.starts_with("threadgroup_position") ? "outer" : "inner";
    }
  }
  return arguments;
}

/// Builds a shared library, unless an earlier run has left the same one.
std::string build(const std::string& program, const std::string& optimization) {
  // Contraction is on, as in Metal, until the source turns it off.
  const std::string command =
      STAND_IN_CLANG
      " -x c++ -std=c++14 -shared -fPIC -nostdlib -nostdinc -fno-math-errno "
      "-mfma -ffp-contract=on -Wno-everything -Werror=unknown-attributes "
      "-Werror=c++11-narrowing -I '" STAND_IN_FOLDER "' " +
      optimization;
  std::string header;
  std::getline(std::ifstream(STAND_IN_FOLDER "/metal_stdlib"), header, '\0');
  std::string path = STAND_IN_CACHE "/" +
                     std::to_string(std::hash<std::string>()(command + header + program)) + ".so";
  if (access(path.c_str(), F_OK) == 0) return path;

  const std::string draft = path + "." + std::to_string(getpid());
  std::ofstream(draft + ".metal") << program;
  const std::string line = command + " '" + draft + ".metal' -o '" + draft + "' 2>&1";
  FILE* const compiler = popen(line.c_str(), "r");  // NOLINT(bugprone-command-processor)
  require(compiler != nullptr, "Clang could not be started");
  std::string messages;
  for (int c = 0; (c = std::fgetc(compiler)) != EOF;) messages += static_cast<char>(c);
  if (pclose(compiler) != 0) throw std::runtime_error(messages);
  std::remove((draft + ".metal").c_str());
  std::rename(draft.c_str(), path.c_str());
  return path;
}

}  // namespace

void fault(const char* cause) {
  if (first_fault == nullptr) first_fault = cause;
}

std::string take_fault() {
  return first_fault == nullptr ? "" : std::exchange(first_fault, nullptr);
}

Kernel::Kernel(std::string source) : source_(std::move(source)) {
  require(source_.find("#pragma METAL fp contract(off)\n") != std::string::npos,
          "the source leaves contraction on");
  load("-O0");
}

bool Kernel::is_named(const std::string& name) const {
  return source_.find("\nvoid " + name + "(") != std::string::npos;
}

void Kernel::load(const std::string& optimization) {
  const std::string caller =
      "extern \"C\" void stand_in_thread(const ulong* bindings, uint outer, uint inner) { run(" +
      arguments_of(source_) + "); }\n";
  void* const library = dlopen(build(source_ + caller, optimization).c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  *static_cast<decltype(&translate)*>(dlsym(library, "stand_in_translate")) = translate;
  *static_cast<void (**)()>(dlsym(library, "stand_in_barrier")) = Fiber::yield;
  thread_ = reinterpret_cast<decltype(thread_)>(dlsym(library, "stand_in_thread"));
}

void Kernel::run(const Bindings& bindings, uint32_t threadgroups, uint32_t threads) {
  // Most kernels run over few elements, and would take longer to optimize than to run.
  constexpr uint64_t kWorthOptimizing = 500;
  const uint64_t before = std::exchange(threadgroups_run_, threadgroups_run_ + threadgroups);
  if (before < kWorthOptimizing && threadgroups_run_ >= kWorthOptimizing) load("-O1");

  constexpr unsigned kNearestAndFlushing = 0x9FC0;
  const unsigned callers_mode = _mm_getcsr();
  const bool waits = source_.find("BARRIER();") != std::string::npos;
  _mm_setcsr(kNearestAndFlushing);
  for (uint32_t group = 0; group < threadgroups; ++group) {
    if (waits) {
      Fiber::body = [&](uint32_t thread) { thread_(bindings.data(), group, thread); };
      run_fibers(threads);
    } else {
      for (uint32_t thread = 0; thread < threads; ++thread) thread_(bindings.data(), group, thread);
    }
  }
  _mm_setcsr(callers_mode);
}

}  // namespace stand_in
