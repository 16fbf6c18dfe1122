// The caller's queue and buffers, on a Mac's GPU or on the stand-in.
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#include <gtest/gtest.h>

#include <Metal/Metal.hpp>
#include <algorithm>
#include <cstring>
#include <vector>

#include "lanewise/lanewise.h"
#include "lanewise/metal.h"

namespace {

namespace lw = lanewise;
using Buffer = NS::SharedPtr<MTL::Buffer>;
using Floats = std::vector<float>;
constexpr lw::DType kFloat = lw::DType::Float32;

class Metal : public testing::Test {
 protected:
  Buffer buffer_of(const Floats& values, MTL::ResourceOptions options = 0) const {
    Buffer buffer = NS::TransferPtr(native->newBuffer(4 * values.size(), options));
    std::memcpy(buffer->contents(), values.data(), buffer->length());
    return buffer;
  }

  static Floats read(const Buffer& buffer) {
    const auto* first = static_cast<const float*>(buffer->contents());
    return {first, first + buffer->length() / 4};
  }

  /// The caller's own work.
  NS::SharedPtr<MTL::CommandBuffer> copy(const Buffer& from, const Buffer& to) const {
    MTL::CommandBuffer* const commands = queue->commandBuffer();
    MTL::BlitCommandEncoder* const encoder = commands->blitCommandEncoder();
    encoder->copyFromBuffer(from.get(), 0, to.get(), 0, from->length());
    encoder->endEncoding();
    commands->commit();
    return NS::RetainPtr(commands);
  }

  NS::SharedPtr<NS::AutoreleasePool> pool = NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
  lw::Device device{"metal:0"};
  MTL::Device* native = static_cast<MTL::Device*>(lw::metal::native_device(device));
  NS::SharedPtr<MTL::CommandQueue> queue = NS::TransferPtr(native->newCommandQueue());
  lw::Stream stream{queue.get()};
};

TEST_F(Metal, ACallTakesItsPlaceInTheCallersQueue) {
  const Buffer source = buffer_of({-1, -2, 3, -4, -5});
  const Buffer work = buffer_of(Floats(5));
  const Buffer result = buffer_of(Floats(5));
  copy(source, work);
  const lw::Tensor inner = lw::metal::tensor(work.get(), 12, kFloat, {3}, {-1});
  lw::relu(inner, {.out = inner, .stream = stream});
  copy(work, result)->waitUntilCompleted();
  EXPECT_EQ(read(result), (Floats{-1, 0, 3, 0, -5}));
}

TEST_F(Metal, TheManualsExampleRuns) {
  using namespace lanewise;
  const Buffer halves = buffer_of({0, 0});
  const uint16_t thirty_two = 0x5000;
  std::fill_n(static_cast<uint16_t*>(halves->contents()), 4, thirty_two);
  void* const buffer = halves.get();
  void* const queue = stream.handle;
  const int64_t offset = 4;
  const int64_t rows = 1;
  const int64_t columns = 2;

  const Tensor x = metal::tensor(buffer, offset, DType::Float16, {rows, columns});
  const Tensor y = silu(x, {.stream = {queue}});
  const auto [result, start] = metal::locate(y);

  synchronize(device, stream);
  const auto* const found = static_cast<uint16_t*>(static_cast<MTL::Buffer*>(result)->contents());
  EXPECT_EQ(found[start / 2 + 1], thirty_two);
}

TEST_F(Metal, AListSpansBuffersThatTheCallerLetsGoAtOnce) {
  std::vector<lw::Tensor> list;
  for (int i = 0; i < 500; ++i) {
    list.push_back(lw::metal::tensor(buffer_of({9, 1, -2}).get(), 4, kFloat, {2}));
  }
  const lw::Tensor norm = lw::norm(list, 1, false, {.stream = stream});
  list.clear();
  const auto [buffer, offset] = lw::metal::locate(norm);
  lw::synchronize(device, stream);
  EXPECT_EQ(offset, 0);
  EXPECT_EQ(read(NS::RetainPtr(static_cast<MTL::Buffer*>(buffer))), Floats{1500});
}

TEST_F(Metal, ABufferIsReleasedWhenItsTensorsAndItsWorkAreGone) {
  const Buffer buffer = buffer_of({-1, 2});
  const NS::UInteger before = buffer->retainCount();
  {
    const lw::Tensor both = lw::metal::tensor(buffer.get(), 0, kFloat, {2});
    EXPECT_EQ(lw::metal::locate(lw::metal::tensor(buffer.get(), 4, kFloat, {})).offset, 4);
    lw::relu(both, {.out = both, .stream = stream});
  }
  EXPECT_GT(buffer->retainCount(), before);
  lw::synchronize(device, stream);
  EXPECT_EQ(buffer->retainCount(), before);
  EXPECT_EQ(read(buffer), (Floats{0, 2}));
}

TEST_F(Metal, APrivateBufferIsReadFromAnyByte) {
  const Buffer source = buffer_of(Floats(2));
  std::memcpy(source->contents(), "lanewise", 8);
  const Buffer hidden = NS::TransferPtr(native->newBuffer(8, MTL::ResourceStorageModePrivate));
  copy(source, hidden);
  const lw::Tensor host =
      lw::metal::tensor(hidden.get(), 3, lw::DType::UInt8, {4}).to(lw::Device(), stream);
  EXPECT_EQ(std::string(static_cast<const char*>(host.data()), 4), "ewis");
}

TEST_F(Metal, ASteadyCallAllocatesNoMoreScratch) {
  const lw::Tensor x = lw::metal::tensor(buffer_of(Floats(50000, 1)).get(), 0, kFloat, {50000});
  std::vector<size_t> held;
  for (int i = 0; i < 3; ++i) {
    lw::norm(x, 2, false, {.stream = stream});
    lw::synchronize(device, stream);
    held.push_back(lw::scratch_bytes(device));
  }
  EXPECT_GT(held[0], 0);
  EXPECT_EQ(held[2], held[0]);
}

TEST_F(Metal, RefusalsSayWhatIsWrong) {
  const auto refusal = [](const Buffer& buffer, size_t offset, int64_t size, int64_t stride) {
    try {
      lw::metal::tensor(buffer.get(), offset, kFloat, {size}, {stride});
    } catch (const lw::ValueError& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  const Buffer four = buffer_of(Floats(4));
  EXPECT_EQ(refusal(four, 4, 3, 1), "");
  EXPECT_EQ(refusal(four, 4, 4, 1),
            "metal::tensor: shape (4,), strides (1,) and offset 4 leave a buffer of 16 bytes");
  EXPECT_NE(refusal(four, 4, 3, -1), "");
  EXPECT_NE(refusal(four, SIZE_MAX - 3, 1, 1), "");
  EXPECT_EQ(refusal(four, 2, 1, 1), "metal::tensor: offset is 2, which splits a float32");
  EXPECT_EQ(refusal({}, 0, 1, 1), "metal::tensor: buffer is null");
  EXPECT_EQ(refusal(buffer_of({0}, MTL::ResourceHazardTrackingModeUntracked), 0, 1, 1),
            "metal::tensor: buffer is untracked, but calls are ordered by Metal's hazard tracking");
  EXPECT_THROW(lw::metal::native_device(lw::Device()), lw::ValueError);
  EXPECT_THROW(lw::metal::locate(lw::Tensor::empty({1}, kFloat)), lw::ValueError);
  EXPECT_THROW(lw::Tensor::empty({int64_t{1} << 50}, kFloat, device), lw::OutOfMemory);
}

#ifndef __APPLE__  // what a GPU makes of this is undefined
TEST_F(Metal, AFaultOnTheDeviceIsReportedOnce) {
  const Buffer unknown = buffer_of({-1});
  const lw::Tensor x(reinterpret_cast<void*>(unknown->gpuAddress()), kFloat, {1}, {}, device);
  lw::relu(x, {.stream = stream});
  try {
    lw::synchronize(device, stream);
    ADD_FAILURE() << "the stand-in let a kernel read a buffer that is not resident";
  } catch (const lw::DeviceError& error) {
    EXPECT_STREQ(error.what(),
                 "metal: an earlier call failed: an access to a buffer that is not resident");
  }
  EXPECT_NO_THROW(lw::synchronize(device, stream));
}
#endif

}  // namespace
