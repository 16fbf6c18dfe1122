// What a back end provides. It runs programs, and knows no operation.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "lanewise/device.h"

namespace lanewise {

struct CastSpec;
struct Flaws;
struct Program;
struct Walk;

/// A program compiled for one device.
struct Executable {
  virtual ~Executable() = default;
  /// The elements that one workgroup or task takes, where the program leaves that open.
  int64_t chunk = 0;
};

/// One run of a program over a table; ir/program.h has the table's format.
struct Launch {
  const Executable* executable;
  std::span<const uint64_t> table;
  uint32_t items;
  uint32_t chunks;
};

/// A call's launches, in order.
struct Work {
  std::span<const Launch> launches;
  size_t scratch_bytes;
  /// Completes the tables, given the address of the scratch memory.
  std::function<void(uint64_t scratch)> fill;
};

/// lanewise's own streams are numbers above every address, so that no back end takes one for a
/// queue. This one only compiles, and each after it is a recording.
inline constexpr uint64_t kCompileOnly = uint64_t{0xFFFF} << 48;

inline bool is_compile_only(Stream stream) {
  return reinterpret_cast<uintptr_t>(stream.handle) == kCompileOnly;
}
inline bool is_recording(Stream stream) {
  return reinterpret_cast<uintptr_t>(stream.handle) > kCompileOnly;
}

/// The stream whose work an operation waits for. Nothing runs on one that only compiles, so the
/// default takes its place. A recording is refused.
Stream to_wait_for(Stream stream, std::string_view operation);

/// An open device. Any thread may use it.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::string description() const = 0;
  /// Whether it is a GPU's driver that runs on the CPU.
  virtual bool is_software() const { return false; }
  /// Whether `submit` knows recordings.
  virtual bool can_record() const { return false; }

  /// A closed device refuses all work. It is never destroyed, so its address tells it from others.
  bool is_closed() const { return is_closed_; }
  /// Closed, and without a tensor that could be taken for one of the next device of its name.
  virtual bool is_vacant() const { return false; }

  /// Whether the hardware runs a cast that is not a plain one. `uncorrected` asks instead whether
  /// it has an instruction at all, whatever its answers: what a node marked kUncorrected runs.
  virtual bool converts(const CastSpec& /*spec*/, bool /*uncorrected*/) const { return false; }
  /// What a probe found, and lowering corrects; null on a device that needs no probe.
  virtual const Flaws* flaws() const { return nullptr; }

  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  /// Copies follow the work on `stream`, and are complete on return.
  virtual void upload(void* to, const void* host, size_t bytes, Stream stream) = 0;
  virtual void download(void* host, const void* from, size_t bytes, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;

  /// Resets what `compile` makes no use of, so that walks which differ only in that share a kernel.
  /// The table's format must stay as it is.
  virtual void simplify(Walk& /*walk*/) const {}
  virtual std::shared_ptr<const Executable> compile(const Program& program) = 0;
  /// No other call touches the work's scratch until its last launch has ended.
  virtual void submit(Stream stream, const Work& work) = 0;
  virtual size_t scratch_bytes() = 0;

 protected:
  std::atomic<bool> is_closed_ = false;
};

struct Backend {
  std::string_view name;
  int dlpack_type;
  /// Loads the driver. Throws a DeviceError that says what to install, rather than return zero.
  int (*count)();
  std::unique_ptr<Runtime> (*open)(int index);
  /// `target` names a generation of devices in the back end's own words, or is empty.
  std::string (*emit)(const Program& program, std::string_view target);
};

/// Every back end of this build, the CPU first.
std::span<const Backend* const> backends();
const Backend& backend_named(std::string_view name);

/// Opens a device when it is first used.
Runtime& runtime(Device device);

/// Names a device that the caller has opened. `devices` does not list it, and no other gets its
/// name until it is vacant.
Device add_device(const Backend& backend, std::unique_ptr<Runtime> opened);

}  // namespace lanewise
