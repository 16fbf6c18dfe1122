// The ways in: the back end's entry in the registry, and lanewise/vulkan.h.
#include <unistd.h>

#include <cstdlib>

#include "backends/vulkan/runtime.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace vulkan {
namespace {

VulkanRuntime& runtime_of(Device device, std::string_view operation) {
  if (backends()[device.backend] != &kVulkanBackend) {
    throw ValueError(text(operation, ": device is '", device, "', but must be a Vulkan device"));
  }
  return static_cast<VulkanRuntime&>(runtime(device));
}

std::unique_ptr<Runtime> open(int index) {
  static std::vector<VulkanRuntime*> opened;
  static const pid_t process = getpid();
  auto runtime = std::make_unique<VulkanRuntime>(open_device(physical_devices()[index]));
  opened.push_back(runtime.get());
  // Registered after the driver's own handlers, this runs before them.
  std::atexit([] {
    if (getpid() == process) opened.back()->abandon();
    opened.pop_back();
  });
  return runtime;
}

}  // namespace

AdoptedDevice::AdoptedDevice(const DeviceInfo& info)
    : device_(add_device(kVulkanBackend, std::make_unique<VulkanRuntime>(info))) {}

AdoptedDevice::~AdoptedDevice() { runtime_of(device_, "AdoptedDevice").close(); }

Tensor tensor(Device device, BufferOffset place, DType dtype, Shape shape, Shape strides,
              std::shared_ptr<void> owner) {
  VulkanRuntime& runtime = runtime_of(device, "tensor");
  if (place.buffer == VK_NULL_HANDLE) throw ValueError("tensor: buffer is null");
  const int size = size_of(dtype);
  if (place.offset % size != 0) {
    throw ValueError(text("tensor: offset is ", place.offset, ", but must be a multiple of ", size,
                          " for ", dtype));
  }
  const Tensor layout(static_cast<void*>(nullptr), dtype, std::move(shape), std::move(strides));
  const Extent extent = extent_of(layout.shape(), layout.strides()).value();
  const VkDeviceSize before = byte_offset(-extent.first, dtype);
  std::shared_ptr<void> bytes =
      runtime.borrow({place.buffer, place.offset - before}, before + byte_end(extent.end, dtype),
                     std::move(owner));
  void* const data = reinterpret_cast<void*>(address_of(bytes.get()) + before);
  return {data, dtype, layout.shape(), layout.strides(), device, std::move(bytes)};
}

BufferOffset locate(const Tensor& tensor) {
  return runtime_of(tensor.device(), "locate").locate(tensor.data(), tensor.size() > 0 ? 1 : 0);
}

void flush(Device device) { runtime_of(device, "flush").flush(); }

Recording::Recording(Device device, VkCommandBuffer commands) : device_(device) {
  if (commands == VK_NULL_HANDLE) throw ValueError("Recording: commands is null");
  stream_ = runtime_of(device, "Recording").start_recording(commands);
}

Recording::~Recording() { runtime_of(device_, "Recording").end_recording(stream_); }

Stream compile_only() { return {reinterpret_cast<void*>(kCompileOnly)}; }

}  // namespace vulkan

extern const Backend kVulkanBackend{
    "vulkan", vulkan::kDlpackType,
    [] { return static_cast<int>(vulkan::physical_devices().size()); }, vulkan::open, vulkan::emit};

}  // namespace lanewise
