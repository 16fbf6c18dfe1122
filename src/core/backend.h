// What a back end provides. It runs programs, and knows no operation.
#pragma once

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

/// An open device. Any thread may use it.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::string description() const = 0;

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

  virtual std::shared_ptr<const Executable> compile(const Program& program) = 0;
  /// No other call touches the work's scratch until its last launch has ended.
  virtual void submit(Stream stream, const Work& work) = 0;
  virtual size_t scratch_bytes() = 0;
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
/// name.
Device add_device(const Backend& backend, std::unique_ptr<Runtime> opened);

}  // namespace lanewise
