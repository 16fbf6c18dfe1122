// What the library needs of SYCL. It lies in a module, so that the library loads without SYCL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "lanewise/device.h"

namespace lanewise::sycl {

struct Function {
  virtual ~Function() = default;
};

struct Completion {
  virtual ~Completion() = default;
  virtual bool has_come() const = 0;
  virtual void wait() const = 0;
};
using Event = std::shared_ptr<const Completion>;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Run {
  const Function* function;
  size_t workgroups;
  size_t threads;
  /// The words of the kernel's one argument. They are read at once.
  std::span<const uint64_t> argument;
};

using Command = std::variant<Copy, Run>;

struct Queue {
  /// Equal for copies of a sycl::queue, and zero for the device's own.
  size_t id;
  /// Its commands go into a graph, and their events mean nothing to the host.
  bool is_recording;
};

enum class Place : uint8_t { Device, Pinned };

/// A device in a context. A Stream points to a sycl::queue. Failures are thrown as the library's
/// own errors.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual std::string description() const = 0;
  virtual bool has_float64() const = 0;
  virtual bool is_cpu() const = 0;

  virtual void* allocate(size_t bytes, Place place) = 0;
  /// Does not wait for the work that uses the memory.
  virtual void free(void* memory) noexcept = 0;

  /// The kernel "run" of a source in OpenCL C.
  virtual std::unique_ptr<const Function> build(const std::string& source) = 0;

  /// Whether a caller's queue has this device and context.
  virtual bool serves(Stream queue) const = 0;
  /// Refuses a queue that it does not serve.
  virtual Queue identify(Stream stream) const = 0;
  /// Even on an out-of-order queue the commands run one by one, after its earlier work and before
  /// its later work.
  virtual Event submit(Stream stream, std::span<const Command> commands,
                       std::span<const Event> after) = 0;
  virtual void synchronize(Stream stream) = 0;
};

struct Module {
  /// For each device, in the order by which DLPack numbers them: why it is of no use, or nothing.
  std::vector<std::string> (*obstacles)();
  /// In its platform's default context.
  std::unique_ptr<Driver> (*open)(int index);
  /// The index at which `open` serves a queue, if there is one.
  std::optional<int> (*index_of)(Stream queue);
  std::unique_ptr<Driver> (*adopt)(Stream queue);
};

/// Loads the module, or throws a DeviceError that says what is missing.
const Module& module();

/// The devices ahead of the first that is of no use. Throws a DeviceError rather than return zero.
int count_devices();

}  // namespace lanewise::sycl
