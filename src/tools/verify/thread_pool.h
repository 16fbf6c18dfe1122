// Threads that split one job at a time.
#pragma once

#include <barrier>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace lanewise::verify {

class ThreadPool {
 public:
  /// Parts are numbered in the order of their ranges.
  using Job = std::function<void(size_t part, uint64_t begin, uint64_t end)>;

  /// 0 threads is one for each core. The calling thread is one of them.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  size_t size() const { return errors_.size(); }

  /// Gives each thread a part of [0, count), in the default floating-point mode, and waits.
  /// Rethrows the first part's exception.
  void split(uint64_t count, const Job& job);

 private:
  void run_part(size_t part);
  void stop();

  std::vector<std::exception_ptr> errors_;
  std::barrier<> barrier_;
  std::vector<std::thread> workers_;
  const Job* job_ = nullptr;
  uint64_t count_ = 0;
};

}  // namespace lanewise::verify
