// Where tensors live and kernels run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace lanewise {

/// A device's name. No driver is loaded until the device is used.
struct Device {
  uint8_t backend = 0;
  uint8_t index = 0;

  /// The CPU.
  Device() = default;
  /// "cpu", "cuda", "cuda:1".
  explicit Device(std::string_view name);

  static Device from_dlpack(int type, int index);
  int dlpack_type() const;

  std::string str() const;
  bool is_host() const { return backend == 0; }
  bool operator==(const Device&) const = default;
};

/// The caller's queue, such as a cudaStream_t. Null is the device's default one.
struct Stream {
  void* handle = nullptr;
};

std::vector<Device> devices();

/// A line for each device, and for each back end that has none the reason why.
std::string describe_devices();

/// Adds a folder of Python packages in which to look for run-time compilers.
void add_package_folder(std::string folder);

/// Waits for the work on a stream.
void synchronize(Device device, Stream stream = {});

/// The bytes of scratch and tables that the library holds for a device.
size_t scratch_bytes(Device device);

/// CPU threads for a launch. Zero, the default, follows OpenMP's count in a process that has
/// loaded it (as PyTorch does), and otherwise takes every core that the process may use.
void set_num_threads(int count);
int get_num_threads();

/// Until the end of the scope, the CPU work of this thread's calls runs on the caller's pool, and
/// the library starts no thread for it. The innermost scope counts, in place of set_num_threads.
class ThreadPoolScope {
 public:
  /// Calls `task(i)` for each i below `count`, on any threads and in any order, and returns or
  /// throws only when none is still to end. Tasks never throw, and never wait for each other.
  using ParallelFor = std::function<void(int count, const std::function<void(int)>& task)>;

  /// A launch is cut into at most `threads` tasks. One thread needs no pool.
  explicit ThreadPoolScope(int threads, ParallelFor parallel_for = {});
  ~ThreadPoolScope();
  ThreadPoolScope(const ThreadPoolScope&) = delete;
  ThreadPoolScope& operator=(const ThreadPoolScope&) = delete;

  int threads() const { return threads_; }
  const ParallelFor& parallel_for() const { return parallel_for_; }

 private:
  int threads_;
  ParallelFor parallel_for_;
  const ThreadPoolScope* outer_;
};

/// The SIMD targets that this CPU can run, best first. Each gives the same bits.
std::vector<std::string> simd_targets();
void set_simd_target(std::string_view name);
std::string get_simd_target();

}  // namespace lanewise
