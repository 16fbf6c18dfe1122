// A GPU of a Mac as a device. Each call is one command buffer, which Metal's hazard tracking orders
// after the earlier ones of its queue.
#include <algorithm>
#include <cstring>
#include <limits>

#include "backends/compiled.h"
#include "backends/metal/calls.h"
#include "backends/metal/dialect.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "core/text.h"
#include "lanewise/error.h"
#include "lanewise/metal.h"

namespace lanewise {
namespace metal {
namespace {

using Kernels = KernelCache<Owned<MTL::ComputePipelineState>>;

/// Whether the encoder can carry a launch's table itself.
bool is_small(const Launch& launch) {
  constexpr size_t kMaxBytes = 4096;
  return launch.table.size_bytes() <= kMaxBytes;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

std::byte* contents(const Buffer& buffer) { return static_cast<std::byte*>(buffer->contents()); }

void dispatch(MTL::ComputeCommandEncoder* encoder, const Launch& launch) {
  // A thread's position in the grid has 32 bits.
  constexpr uint32_t kMaxWorkgroups = std::numeric_limits<uint32_t>::max() / kWorkgroup;
  const uint32_t workgroups = source_of(launch).workgroups(launch.chunks);
  encoder->setComputePipelineState(Kernels::code_of(launch).get());
  for (uint32_t first = 0; first < workgroups; first += kMaxWorkgroups) {
    const Part part{launch.items, first};
    encoder->setBytes(&part, sizeof(part), 1);
    encoder->dispatchThreadgroups(MTL::Size(std::min(workgroups - first, kMaxWorkgroups), 1, 1),
                                  MTL::Size(kWorkgroup, 1, 1));
  }
}

class MetalRuntime final : public Runtime {
 public:
  explicit MetalRuntime(MTL::Device* device)
      : device_(device), own_queue_(NS::TransferPtr(device->newCommandQueue())), calls_(device) {
    if (!own_queue_) throw DeviceError("metal: the device gave no command queue");
    flaws_ = probe(*this, false);
    calls_.drop_spare_blocks();
  }

  MTL::Device* device() const { return device_; }
  Buffers& buffers() { return buffers_; }

  std::string description() const override {
    const Pool pool;
    return text(device_->name()->utf8String(), ", ", device_->recommendedMaxWorkingSetSize() >> 30,
                " GiB, no float64; ", lanewise::describe(flaws_));
  }

  const Flaws* flaws() const override { return &flaws_; }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const Pool pool;
    calls_.collect();
    return buffers_.hold(new_buffer(device_, bytes));
  }

  // Only the library's own buffers are uploaded to, and those are shared with the host.
  void upload(void* to, const void* host, size_t bytes, Stream stream) override {
    const Pool pool;
    const auto [buffer, offset] = buffers_.find(to, bytes);
    calls_.wait(queue(stream));
    std::memcpy(contents(buffer) + offset, host, bytes);
  }

  void download(void* host, const void* from, size_t bytes, Stream stream) override {
    const Pool pool;
    Buffers::Place place = buffers_.find(from, bytes);
    if (place.buffer->storageMode() != MTL::StorageModeShared) {
      place = copy_to_shared(place, bytes, stream);
    }
    calls_.wait(queue(stream));
    std::memcpy(host, contents(place.buffer) + place.offset, bytes);
  }

  void synchronize(Stream stream) override {
    const Pool pool;
    calls_.wait(queue(stream));
  }

  std::shared_ptr<const Executable> compile(const Program& program) override {
    return kernels_.find_or_build(print(program, dialect(flaws_)), [&](const std::string& source) {
      return metal::compile(device_, source);
    });
  }

  void submit(Stream stream, const Work& work) override {
    constexpr size_t kAlignment = 16;
    const Pool pool;
    size_t next_table = round_up(work.scratch_bytes, kAlignment);
    size_t block_bytes = next_table;
    for (const Launch& launch : work.launches) {
      block_bytes += is_small(launch) ? 0 : round_up(launch.table.size_bytes(), kAlignment);
    }
    Call call = calls_.begin(queue(stream), block_bytes);
    work.fill(call.block ? call.block->gpuAddress() : 0);
    call.used = buffers_.named_by(work.launches);
    if (call.block) call.used.push_back(call.block);
    std::vector<const MTL::Resource*> resident;
    resident.reserve(call.used.size());
    for (const Buffer& buffer : call.used) resident.push_back(buffer.get());

    MTL::ComputeCommandEncoder* const encoder = call.commands->computeCommandEncoder();
    if (encoder == nullptr) throw DeviceError("metal: the command buffer gave no encoder");
    encoder->useResources(resident.data(), resident.size(),
                          MTL::ResourceUsageRead | MTL::ResourceUsageWrite);
    for (const Launch& launch : work.launches) {
      const size_t bytes = launch.table.size_bytes();
      if (is_small(launch)) {
        encoder->setBytes(launch.table.data(), bytes, 0);
      } else {
        std::memcpy(contents(call.block) + next_table, launch.table.data(), bytes);
        encoder->setBuffer(call.block.get(), next_table, 0);
        next_table += round_up(bytes, kAlignment);
      }
      dispatch(encoder, launch);
    }
    encoder->endEncoding();
    calls_.commit(std::move(call));
  }

  size_t scratch_bytes() override { return calls_.block_bytes(); }

 private:
  MTL::CommandQueue* queue(Stream stream) const {
    return stream.handle != nullptr ? static_cast<MTL::CommandQueue*>(stream.handle)
                                    : own_queue_.get();
  }

  /// A blit moves whole words.
  Buffers::Place copy_to_shared(const Buffers::Place& from, size_t bytes, Stream stream) {
    constexpr size_t kWord = 4;
    const size_t first = from.offset / kWord * kWord;
    const size_t end =
        std::min<size_t>(round_up(from.offset + bytes, kWord), from.buffer->length());
    const Buffer copy = new_buffer(device_, end - first);
    Call call = calls_.begin(queue(stream));
    MTL::BlitCommandEncoder* const encoder = call.commands->blitCommandEncoder();
    if (encoder == nullptr) throw DeviceError("metal: the command buffer gave no encoder");
    encoder->copyFromBuffer(from.buffer.get(), first, copy.get(), 0, end - first);
    encoder->endEncoding();
    calls_.commit(std::move(call));
    return {copy, from.offset - first};
  }

  MTL::Device* device_;
  Owned<MTL::CommandQueue> own_queue_;
  Buffers buffers_;
  Calls calls_;
  Flaws flaws_;
  Kernels kernels_;
};

int count() {
  if (all_devices().empty()) throw DeviceError("Metal found no GPU");
  return static_cast<int>(all_devices().size());
}

std::unique_ptr<Runtime> open(int index) {
  const Pool pool;
  return std::make_unique<MetalRuntime>(all_devices().at(index).get());
}

MetalRuntime& runtime_of(Device device, std::string_view function) {
  if (device.backend != Device("metal").backend) {
    throw ValueError(text("metal::", function, ": ", device, " is not a Metal device"));
  }
  return static_cast<MetalRuntime&>(runtime(device));
}

}  // namespace

void* native_device(Device device) { return runtime_of(device, "native_device").device(); }

Tensor tensor(void* buffer, size_t offset, DType dtype, Shape shape, Shape strides) {
  const auto refuse = [](const auto&... parts) {
    throw ValueError(text("metal::tensor: ", parts...));
  };
  if (buffer == nullptr) refuse("buffer is null");
  const Pool pool;
  const Buffer given = NS::RetainPtr(static_cast<MTL::Buffer*>(buffer));
  if (given->hazardTrackingMode() == MTL::HazardTrackingModeUntracked) {
    refuse("buffer is untracked, but calls are ordered by Metal's hazard tracking");
  }
  if (offset % size_of(dtype) != 0) refuse("offset is ", offset, ", which splits a ", dtype);
  int index = 0;
  while (index < count() && all_devices()[index].get() != given->device()) ++index;
  if (index == count()) refuse("buffer is of a GPU that was attached after the first call");
  const Device device(text("metal:", index));

  const std::shared_ptr<void> held = runtime_of(device, "tensor").buffers().hold(given);
  const Tensor described(held.get(), dtype, std::move(shape), std::move(strides), device);
  const auto elements_in = [&](size_t bytes) {
    return static_cast<int64_t>(is_nibble(dtype) ? 2 * bytes : bytes / size_of(dtype));
  };
  const int64_t elements = elements_in(given->length());
  const int64_t start = elements_in(std::min(offset, given->length() + 8));
  const Extent extent = extent_of(described.shape(), described.strides()).value_or(Extent{});
  if (start + extent.first < 0 || start + extent.end > elements) {
    refuse("shape ", described.shape(), ", strides ", described.strides(), " and offset ", offset,
           " leave a buffer of ", given->length(), " bytes");
  }
  const Tensor whole(held.get(), dtype, {elements}, {}, device, held);
  return whole.as_strided(described.shape(), described.strides(), start);
}

Location locate(const Tensor& tensor) {
  const Pool pool;
  const auto [buffer, offset] =
      runtime_of(tensor.device(), "locate").buffers().find(tensor.data(), 0);
  return {buffer.get(), offset};
}

}  // namespace metal

extern const Backend kMetalBackend{"metal", metal::kDlpackType, metal::count, metal::open,
                                   metal::emit};

}  // namespace lanewise
