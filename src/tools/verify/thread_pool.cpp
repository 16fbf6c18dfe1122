#include "tools/verify/thread_pool.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "tools/verify/float_mode.h"

namespace lanewise::verify {
namespace {

size_t thread_count(int threads) {
  if (threads < 0) {
    throw std::invalid_argument("verify: threads is " + std::to_string(threads) +
                                ", but must not be negative");
  }
  return threads > 0 ? threads : std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace

ThreadPool::ThreadPool(int threads) : errors_(thread_count(threads)), barrier_(size()) {
  try {
    for (size_t part = 1; part < size(); ++part) {
      workers_.emplace_back([this, part] {
        for (barrier_.arrive_and_wait(); job_; barrier_.arrive_and_wait()) run_part(part);
      });
    }
  } catch (...) {
    for (size_t part = workers_.size() + 1; part < size(); ++part) barrier_.arrive_and_drop();
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  job_ = nullptr;
  barrier_.arrive_and_wait();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::split(uint64_t count, const Job& job) {
  job_ = &job;
  count_ = count;
  std::fill(errors_.begin(), errors_.end(), nullptr);
  barrier_.arrive_and_wait();
  run_part(0);
  for (const std::exception_ptr& error : errors_) {
    if (error) std::rethrow_exception(error);
  }
}

void ThreadPool::run_part(size_t part) {
  try {
    const DefaultFloatMode mode;
    (*job_)(part, count_ * part / size(), count_ * (part + 1) / size());
  } catch (...) {
    errors_[part] = std::current_exception();
  }
  barrier_.arrive_and_wait();
}

}  // namespace lanewise::verify
