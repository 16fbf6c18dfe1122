// A Vulkan device, lanewise's own or the caller's.
#pragma once

#include <mutex>
#include <optional>

#include "backends/compiled.h"
#include "backends/vulkan/dialect.h"
#include "backends/vulkan/memory.h"

namespace lanewise {

extern const Backend kVulkanBackend;

namespace vulkan {

class VulkanRuntime : public Runtime {
 public:
  explicit VulkanRuntime(const DeviceInfo& info);
  ~VulkanRuntime() override { close(); }

  std::string description() const override;
  bool is_software() const override { return context_.is_cpu(); }
  bool can_record() const override { return true; }
  bool is_vacant() const override { return is_closed_ && ranges_ == 0; }
  const Flaws* flaws() const override { return &target_.flaws; }
  std::shared_ptr<void> allocate(size_t bytes) override;
  void upload(void* to, const void* host, size_t bytes, Stream stream) override;
  void download(void* host, const void* from, size_t bytes, Stream stream) override;
  void synchronize(Stream stream) override;
  std::shared_ptr<const Executable> compile(const Program& program) override;
  void submit(Stream stream, const Work& work) override;
  size_t scratch_bytes() override;

  /// The caller's bytes from `place` on. The result points at the first.
  std::shared_ptr<void> borrow(BufferOffset place, VkDeviceSize bytes, std::shared_ptr<void> owner);
  BufferOffset locate(const void* address, VkDeviceSize bytes);
  void flush();
  Stream start_recording(VkCommandBuffer commands);
  void end_recording(Stream stream);

  /// Waits for the work, and destroys everything. Later calls are refused.
  void close() noexcept;
  /// At exit: waits for what is running, and never calls the driver again.
  void abandon() noexcept;

 private:
  using Lock = std::unique_lock<std::recursive_mutex>;
  using Kernels = KernelCache<VkPipeline>;

  /// A call's scratch and tables. A barrier keeps it from overwriting an earlier call's.
  struct Scratch {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
  };

  struct Recorded {
    VkCommandBuffer commands;
    Scratch scratch{};
    /// Its tensors, scratch and kernels.
    std::set<std::shared_ptr<const void>> kept{};
  };

  struct Staging {
    std::unique_ptr<Buffer> buffer;
    bool is_busy;
  };

  /// Refuses a closed device.
  Lock lock();
  std::shared_ptr<void> share(Memory::Ranges::iterator range);
  /// Frees the retired memory and pipelines whose work has ended.
  void reclaim() noexcept;
  /// Null for a stream that does not record.
  Recorded* recording_of(Stream stream);
  /// Refuses a stream that is not this device's.
  void check_stream(Stream stream);
  Staging& take_staging();
  void copy(std::byte* host, Address address, size_t bytes, bool to_device, Stream stream);
  void write_tables(VkCommandBuffer commands, std::span<const Launch> launches, Address to);
  uint64_t dispatch(VkCommandBuffer commands, std::span<const Launch> launches, Address tables);

  const Context context_;
  Target target_;
  /// Recursive, since a tensor may be let go at any moment.
  std::recursive_mutex mutex_;
  /// How many that `share` gave out are still in use.
  std::atomic<size_t> ranges_ = 0;
  std::optional<Queue> queue_;
  std::optional<Memory> memory_;
  VkPipelineLayout layout_ = VK_NULL_HANDLE;
  Kernels kernels_;
  /// They end with the device at the latest, though a kernel may outlive it.
  std::set<VkPipeline> pipelines_;
  /// Those of dead kernels, each with the batch that it waits for.
  std::deque<std::pair<uint64_t, VkPipeline>> retired_;
  Scratch scratch_;
  std::deque<Staging> stagings_;
  std::map<void*, Recorded> recordings_;
};

}  // namespace vulkan
}  // namespace lanewise
