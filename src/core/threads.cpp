// A pool that the caller has lent does our work. Without one, OpenMP's threads do where a process
// has them, as with PyTorch: they spin between jobs, and a second pool would fight them for the
// cores. Otherwise a pool of our own does.
#include "core/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/text.h"
#include "lanewise/device.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

class Pool {
 public:
  void run(int helpers, const std::function<void()>& work) {
    // A second caller works alone rather than wait for cores that are taken.
    const std::unique_lock in_use(in_use_, std::try_to_lock);
    if (!in_use) return work();
    std::unique_lock lock(mutex_);
    hire(helpers);
    work_ = &work;
    openings_ = helpers;
    lock.unlock();
    posted_.notify_all();
    work();
    lock.lock();
    openings_ = 0;
    wait(lock, finished_, [&] { return working_ == 0; });
  }

 private:
  void hire(int helpers) {
    try {
      for (; hired_ < helpers; ++hired_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // the threads that exist do it all
    }
  }

  /// Spins briefly first: a step's launches follow each other faster than a thread wakes.
  template <class Ready>
  static void wait(std::unique_lock<std::mutex>& lock, std::condition_variable& signal,
                   Ready ready) {
    lock.unlock();
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
    while (!ready() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    lock.lock();
    signal.wait(lock, ready);
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      wait(lock, posted_, [&] { return openings_ > 0; });
      --openings_;
      ++working_;
      const std::function<void()>& work = *work_;
      lock.unlock();
      work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex in_use_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  const std::function<void()>* work_ = nullptr;
  std::atomic<int> openings_ = 0;
  std::atomic<int> working_ = 0;
  int hired_ = 0;
};

/// Linux's PF_FORKNOEXEC: this process was forked, perhaps before the library was loaded.
bool was_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < kFieldsBeforeFlags; ++i) fields >> line;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// A forked child has none of its parent's threads: it leaves both pools as they are, and makes one.
std::atomic<Pool*> own_pool = new Pool;
std::atomic<bool> is_forked = was_forked();
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  own_pool = new Pool;
  is_forked = true;
});

constexpr int kMaxThreads = 1024;
std::atomic<int> requested_threads = 0;
thread_local const ThreadPoolScope* lent_pool = nullptr;

// Null until `look_for_openmp` finds them.
std::atomic<int (*)()> openmp_max_threads;
std::atomic<void (*)(void (*)(void*), void*, unsigned, unsigned)> openmp_parallel;

template <class Function>
void look_for(std::atomic<Function*>& known, const char* name) {
  if (known != nullptr) return;
  if (void* const found = dlsym(RTLD_DEFAULT, name)) known = reinterpret_cast<Function*>(found);
  dlerror();  // a failure is not the caller's to find
}

int openmp_threads() {
  const auto max_threads = openmp_max_threads.load();
  return max_threads == nullptr ? 0 : max_threads();
}

int usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
}

bool run_on_openmp(int helpers, const std::function<void()>& work) {
  const auto parallel = openmp_parallel.load();
  if (parallel == nullptr || is_forked || helpers >= openmp_threads()) return false;
  // The whole team comes, since OpenMP ends and restarts threads when a team's size changes.
  std::atomic<int> openings = helpers + 1;
  auto member = [&] {
    if (openings.fetch_sub(1) > 0) work();
  };
  parallel([](void* function) { (*static_cast<decltype(member)*>(function))(); }, &member, 0, 0);
  return true;
}

// A call from within a task, or one that the pool gives this thread while it waits, works alone:
// few pools can be entered twice.
void run_on_lent_pool(int helpers, const std::function<void()>& work) {
  const ThreadPoolScope& pool = *lent_pool;
  const ThreadPoolScope while_waiting(1);
  std::atomic<bool> has_run = false;
  pool.parallel_for()(helpers + 1, [&](int /*task*/) {
    const ThreadPoolScope while_working(1);
    work();
    has_run = true;
  });
  if (!has_run) work();  // a pool that was cancelled drops its tasks
}

}  // namespace

ThreadPoolScope::ThreadPoolScope(int threads, ParallelFor parallel_for)
    : threads_(threads), parallel_for_(std::move(parallel_for)), outer_(lent_pool) {
  if (threads < 1 || threads > kMaxThreads) {
    throw ValueError(
        text("ThreadPoolScope: threads is ", threads, ", but must be from 1 to ", kMaxThreads));
  }
  if (threads > 1 && !parallel_for_)
    throw ValueError(text("ThreadPoolScope: parallel_for is empty, but threads is ", threads));
  lent_pool = this;
}

ThreadPoolScope::~ThreadPoolScope() { lent_pool = outer_; }

void look_for_openmp() {
  look_for(openmp_max_threads, "omp_get_max_threads");
  look_for(openmp_parallel, "GOMP_parallel");
}

int thread_count() {
  if (lent_pool != nullptr) return lent_pool->threads();
  if (const int requested = requested_threads; requested > 0) return requested;
  const int shared = openmp_threads();
  return shared > 0 ? shared : usable_cores();
}

void run_together(int helpers, const std::function<void()>& work) {
  if (helpers <= 0) return work();
  if (lent_pool != nullptr) return run_on_lent_pool(helpers, work);
  if (!run_on_openmp(helpers, work)) own_pool.load()->run(helpers, work);
}

void run_tasks(size_t count, const std::function<void(size_t)>& task) {
  if (count == 1) return task(0);
  std::vector<std::exception_ptr> errors(count);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        task(i);
      } catch (...) {
        errors[i] = std::current_exception();
      }
    }
  };
  run_together(static_cast<int>(std::min<size_t>(count, get_num_threads())) - 1, std::cref(work));
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void set_num_threads(int count) {
  if (count < 0 || count > kMaxThreads) {
    throw ValueError(
        text("set_num_threads: count is ", count, ", but must be from 0 to ", kMaxThreads));
  }
  requested_threads = count;
}

int get_num_threads() {
  look_for_openmp();
  return thread_count();
}

}  // namespace lanewise
