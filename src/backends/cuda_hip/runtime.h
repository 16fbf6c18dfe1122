// A GPU with CUDA's kind of streams, modules and graphs.
#pragma once

#include <mutex>

#include "backends/compiled.h"
#include "backends/cuda_hip/api.h"
#include "backends/cuda_hip/memory.h"
#include "codegen/dialect.h"
#include "core/backend.h"

namespace lanewise::cuda_hip {

/// A kernel's first argument is the table's words if they are inline, or else its address and its
/// items. It may take a second: the number of the launch's first workgroup.
class Gpu : public Runtime {
 public:
  std::shared_ptr<void> allocate(size_t bytes) override;
  void upload(void* to, const void* host, size_t bytes, Stream stream) override;
  void download(void* host, const void* from, size_t bytes, Stream stream) override;
  void synchronize(Stream stream) override;

  std::shared_ptr<const Executable> compile(const Program& program) override;
  void submit(Stream stream, const Work& work) override;
  size_t scratch_bytes() override;

 protected:
  /// A launch of more than `max_workgroups` is made in parts.
  Gpu(const Driver& driver, int index, uint32_t max_workgroups);

  virtual Dialect dialect() const = 0;
  /// A module's image.
  virtual std::string build(const std::string& source) const = 0;
  /// Makes this the thread's device. Unless it gives kAlreadyCurrent, `leave` undoes that.
  virtual int enter() const = 0;
  virtual void leave(int entered) const = 0;

  int device() const { return device_; }
  int attribute(int which) const;
  /// The device's name, then `kind`, then the size of its memory.
  std::string describe(std::string_view kind) const;
  void use_memory_pools() { memory_.use_pools(); }

 private:
  class Current;

  Handle capturing_graph(Handle stream) const;
  void launch_all(std::span<const Launch> launches, Address tables, Handle stream) const;

  const Driver& driver_;
  int device_ = 0;
  uint32_t max_workgroups_;
  KernelCache<Handle> kernels_;
  std::mutex mutex_;
  CallMemory memory_;
};

inline constexpr int kAlreadyCurrent = -1;

}  // namespace lanewise::cuda_hip
