#include "backends/vulkan/runtime.h"

#include <algorithm>
#include <cstring>

#include "backends/vulkan/compiler.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::vulkan {
namespace {

/// A copy goes through two pieces of host memory: the device works on one, the host on the other.
constexpr size_t kPieceBytes = 2 << 20;

/// Dead kernels that stay, so that a kernel which is made anew for each call is compiled once.
constexpr size_t kSpareKernels = 16;

void ignoring_failure(const std::function<void()>& action) noexcept {
  try {
    action();
  } catch (const std::exception&) {
    return;  // a lost device has nothing left to wait for
  }
}

}  // namespace

VulkanRuntime::VulkanRuntime(const DeviceInfo& info) : context_(info) {
  target_.push_bytes =
      std::min<uint32_t>(context_.properties.limits.maxPushConstantsSize, kMostPushBytes);
  target_.is_cpu = context_.is_cpu();
  target_.subgroup = context_.subgroup;
  memory_.emplace(context_, queue_.emplace(context_));
  const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                  static_cast<uint32_t>(target_.push_bytes)};
  auto layout = blank<VkPipelineLayoutCreateInfo>(VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO);
  layout.pushConstantRangeCount = 1;
  layout.pPushConstantRanges = &range;
  check(context_.vk.CreatePipelineLayout(context_.device, &layout, nullptr, &layout_),
        "opening the device");
  try {
    target_.flaws = probe(*this, context_.enabled.shaderFloat64);
  } catch (...) {
    close();
    throw;
  }
  scratch_ = {};
}

void VulkanRuntime::close() noexcept {
  const Lock held(mutex_);
  if (is_closed_) return;
  ignoring_failure([&] { queue_->flush(); });
  abandon();
  scratch_ = {};
  recordings_.clear();
  stagings_.clear();
  memory_.reset();
  queue_.reset();
  kernels_.clear();
  for (const VkPipeline pipeline : std::exchange(pipelines_, {})) {
    context_.vk.DestroyPipeline(context_.device, pipeline, nullptr);
  }
  context_.vk.DestroyPipelineLayout(context_.device, layout_, nullptr);
}

void VulkanRuntime::abandon() noexcept {
  const Lock held(mutex_);
  ignoring_failure([&] { queue_->wait(queue_->last_submitted()); });
  is_closed_ = true;
}

VulkanRuntime::Lock VulkanRuntime::lock() {
  Lock held(mutex_);
  if (is_closed_) throw DeviceError("vulkan: the device has been given back to its owner");
  return held;
}

std::string VulkanRuntime::description() const {
  return text(context_.properties.deviceName, context_.is_cpu() ? ", on the CPU, " : ", ",
              context_.v12.driverName, " ", context_.v12.driverInfo,
              context_.enabled.shaderFloat64 ? "; " : ", no float64; ", describe(target_.flaws));
}

// A tensor may outlive `close`, and names its device only by an index. While `ranges_` counts one,
// no newly adopted device gets that index, so a call on the tensor is refused rather than run
// there.
std::shared_ptr<void> VulkanRuntime::share(Memory::Ranges::iterator range) {
  ++ranges_;
  const std::shared_ptr<void> users(reinterpret_cast<void*>(range->first), [this, range](void*) {
    const Lock held(mutex_);
    if (!is_closed_) memory_->retire(range);
    --ranges_;
  });
  range->second.users = users;
  return users;
}

void VulkanRuntime::reclaim() noexcept {
  if (is_closed_) return;
  memory_->reclaim();
  for (; !retired_.empty() && retired_.front().first <= queue_->ended(); retired_.pop_front()) {
    pipelines_.erase(retired_.front().second);
    context_.vk.DestroyPipeline(context_.device, retired_.front().second, nullptr);
  }
}

std::shared_ptr<void> VulkanRuntime::allocate(size_t bytes) {
  const Lock held = lock();
  return share(memory_->allocate(bytes));
}

std::shared_ptr<void> VulkanRuntime::borrow(BufferOffset place, VkDeviceSize bytes,
                                            std::shared_ptr<void> owner) {
  const Lock held = lock();
  VkMemoryRequirements whole{};
  context_.vk.GetBufferMemoryRequirements(context_.device, place.buffer, &whole);
  if (place.offset > whole.size || bytes > whole.size - place.offset) {
    throw ValueError(text("tensor: its ", bytes, " bytes from offset ",
                          static_cast<int64_t>(place.offset), " leave a buffer of ", whole.size));
  }
  const Address address = address_of(context_, place.buffer) + place.offset;
  return share(memory_->borrow({address, bytes, place.buffer, place.offset, std::move(owner)}));
}

BufferOffset VulkanRuntime::locate(const void* address, VkDeviceSize bytes) {
  const Lock held = lock();
  return memory_->locate(address_of(address), bytes);
}

Stream VulkanRuntime::start_recording(VkCommandBuffer commands) {
  const Lock held = lock();
  // Numbers above kCompileOnly tell the planner that a stream records, and none is given out twice.
  // An address could come again, and an ended recording's stream would then write into another's.
  static std::atomic<uint64_t> last = kCompileOnly;
  const Stream stream{reinterpret_cast<void*>(++last)};
  recordings_.emplace(stream.handle, Recorded{commands});
  return stream;
}

void VulkanRuntime::end_recording(Stream stream) {
  const Lock held(mutex_);
  recordings_.extract(stream.handle);
}

VulkanRuntime::Recorded* VulkanRuntime::recording_of(Stream stream) {
  if (stream.handle == nullptr) return nullptr;
  const auto found = recordings_.find(stream.handle);
  if (found != recordings_.end()) return &found->second;
  throw ValueError(
      "vulkan: stream must be the default, compile_only() or a Recording of the device");
}

void VulkanRuntime::check_stream(Stream stream) {
  const Lock held = lock();
  recording_of(stream);
}

void VulkanRuntime::flush() {
  const Lock held = lock();
  queue_->flush();
}

void VulkanRuntime::synchronize(Stream stream) {
  check_stream(stream);
  Lock held = lock();
  const Queue::Submitted last = queue_->flush();
  held.unlock();
  queue_->wait(last);
  held.lock();
  reclaim();
}

VulkanRuntime::Staging& VulkanRuntime::take_staging() {
  const Lock held = lock();
  const auto idle = std::ranges::find(stagings_, false, &Staging::is_busy);
  if (idle == stagings_.end()) {
    return stagings_.emplace_back(
        Staging{std::make_unique<Buffer>(context_, 2 * kPieceBytes, Buffer::Place::Host), true});
  }
  idle->is_busy = true;
  return *idle;
}

void VulkanRuntime::copy(std::byte* host, Address address, size_t bytes, bool to_device,
                         Stream stream) {
  check_stream(stream);
  Lock held = lock();
  const BufferOffset place = memory_->locate(address, bytes);
  Staging& staging = take_staging();
  held.unlock();

  std::array<Queue::Submitted, 2> running;
  const auto length = [&](size_t at) { return std::min(kPieceBytes, bytes - at); };
  for (size_t at = 0; at < bytes + 2 * kPieceBytes; at += kPieceBytes) {
    const size_t half = at / kPieceBytes % 2;
    std::byte* const piece = staging.buffer->mapped + half * kPieceBytes;
    if (running[half]) {
      const size_t earlier = at - 2 * kPieceBytes;
      queue_->wait(running[half]);
      if (!to_device) std::memcpy(host + earlier, piece, length(earlier));
    }
    if (at >= bytes) continue;
    if (to_device) std::memcpy(piece, host + at, length(at));
    BufferOffset from{staging.buffer->handle, half * kPieceBytes};
    BufferOffset to{place.buffer, place.offset + at};
    if (!to_device) std::swap(from, to);
    const VkBufferCopy region{from.offset, to.offset, length(at)};
    const Lock recording = lock();
    context_.vk.CmdCopyBuffer(queue_->next_commands(), from.buffer, to.buffer, 1, &region);
    running[half] = queue_->flush();
  }
  held.lock();
  staging.is_busy = false;
  reclaim();
}

void VulkanRuntime::upload(void* to, const void* host, size_t bytes, Stream stream) {
  copy(static_cast<std::byte*>(const_cast<void*>(host)), address_of(to), bytes, true, stream);
}

void VulkanRuntime::download(void* host, const void* from, size_t bytes, Stream stream) {
  copy(static_cast<std::byte*>(host), address_of(from), bytes, false, stream);
}

std::shared_ptr<const Executable> VulkanRuntime::compile(const Program& program) {
  return kernels_.find_or_build(glsl(program, target_), [&](const std::string& source) {
    Lock held = lock();
    held.unlock();
    const VkPipeline pipeline = make_pipeline(context_, layout_, source);
    held.lock();
    pipelines_.insert(pipeline);
    for (const VkPipeline dead : kernels_.evict(kSpareKernels))
      retired_.emplace_back(queue_->last(), dead);
    reclaim();
    return pipeline;
  });
}

// The tables travel in the command buffer itself, so each replay finds them as they were recorded.
void VulkanRuntime::write_tables(VkCommandBuffer commands, std::span<const Launch> launches,
                                 Address to) {
  constexpr size_t kMostBytes = 65536;
  BufferOffset place = memory_->locate(to, 1);
  for (const Launch& launch : launches) {
    for (auto rest = std::as_bytes(launch.table).first(uploaded_bytes(launch)); !rest.empty();) {
      const size_t bytes = std::min(rest.size(), kMostBytes);
      context_.vk.CmdUpdateBuffer(commands, place.buffer, place.offset, bytes, rest.data());
      place.offset += bytes;
      rest = rest.subspan(bytes);
    }
  }
  add_barrier(context_.vk, commands);
}

uint64_t VulkanRuntime::dispatch(VkCommandBuffer commands, std::span<const Launch> launches,
                                 Address tables) {
  const Api& vk = context_.vk;
  const uint64_t limit = context_.properties.limits.maxComputeWorkGroupCount[0];
  uint64_t total = 0;
  for (const Launch& launch : launches) {
    const Source& source = source_of(launch);
    if (&launch != launches.data()) add_barrier(vk, commands);
    vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, Kernels::code_of(launch));
    const std::span<const uint64_t> words =
        source.inline_table ? launch.table : std::span<const uint64_t>(&tables, 1);
    vk.CmdPushConstants(commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, kHeaderBytes,
                        words.size_bytes(), words.data());
    tables += uploaded_bytes(launch);

    const uint64_t workgroups = source.workgroups(launch.chunks);
    for (uint64_t first = 0; first < workgroups; first += limit) {
      const std::array header{static_cast<uint32_t>(first), launch.items};
      vk.CmdPushConstants(commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, kHeaderBytes, &header);
      vk.CmdDispatch(commands, std::min(limit, workgroups - first), 1, 1);
    }
    total += workgroups;
  }
  return total;
}

void VulkanRuntime::submit(Stream stream, const Work& work) {
  const Lock held = lock();
  Recorded* const recorded = recording_of(stream);
  const CallLayout needed(work);
  Scratch& scratch = recorded != nullptr ? recorded->scratch : scratch_;
  if (needed.bytes() > scratch.bytes) scratch = {allocate(needed.bytes()), needed.bytes()};
  const Address address = address_of(scratch.memory.get());
  work.fill(address);

  if (recorded != nullptr) {
    recorded->kept.insert(scratch.memory);
    for (const Launch& launch : work.launches) {
      recorded->kept.insert(hold_kernel(launch));
      memory_->find_users(launch.table, recorded->kept);
    }
    add_barrier(context_.vk, recorded->commands);
  }
  const VkCommandBuffer commands =
      recorded != nullptr ? recorded->commands : queue_->next_commands();
  if (needed.table_bytes > 0) write_tables(commands, work.launches, address + needed.tables_at);
  const uint64_t workgroups = dispatch(commands, work.launches, address + needed.tables_at);
  if (recorded == nullptr) queue_->count_call(workgroups);
}

size_t VulkanRuntime::scratch_bytes() {
  const Lock held = lock();
  size_t bytes = scratch_.bytes;
  for (const auto& [handle, recorded] : recordings_) bytes += recorded.scratch.bytes;
  return bytes;
}

}  // namespace lanewise::vulkan
