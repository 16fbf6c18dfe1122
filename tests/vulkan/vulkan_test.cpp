// lanewise on an application's device: its buffers, its command buffers, its limits and failures.
#include <gtest/gtest.h>
#include <lanewise/lanewise.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <future>
#include <numeric>
#include <optional>

#include "application.h"
#include "spy.h"

namespace {

namespace lw = lanewise;
namespace vk = lanewise::vulkan;
using Floats = std::vector<float>;
using List = std::vector<lw::Tensor>;
constexpr lw::DType kFloat = lw::DType::Float32;

const lw::Kernel kIncrement = lw::kernel("increment", {"x"}, [](auto x) { assign(x, x + 1); });

template <class Error>
void expect_error(std::string_view part, const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "no error with: " << part;
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(part), std::string_view::npos) << error.what();
  }
}

class Vulkan : public testing::Test {
 protected:
  Vulkan() {
    spy = {};
    info.loader = spying_loader;
  }

  // The validation layers report any other object that outlives the device.
  ~Vulkan() override {
    adopted.reset();
    EXPECT_EQ(spy.allocations, 0);
  }

  lw::Device device() {
    if (!adopted) {
      adopted.emplace(info);
      spy.commands.clear();
    }
    return *adopted;
  }

  lw::Tensor put(Floats values) {
    return lw::Tensor(values.data(), kFloat, {std::ssize(values)}).to(device());
  }

  static Floats read(const lw::Tensor& tensor) {
    const lw::Tensor host = tensor.to(lw::Device());
    const auto* first = static_cast<const float*>(host.data());
    return {first, first + host.size()};
  }

  /// After `call` has been compiled for one shape, it gives the CPU's bits for the others, and
  /// compiles nothing. Its arguments are a matrix, and a vector as long as a row.
  using Call =
      std::function<lw::Tensor(const lw::Tensor& x, const lw::Tensor& row, const lw::Options&)>;
  void expect_served(const Call& call, const lw::Shape& ahead,
                     std::initializer_list<lw::Shape> later) {
    const auto on = [&](lw::Device where, const lw::Shape& shape, lw::Stream stream = {}) {
      Floats values(shape[0] * shape[1]);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = 3 * std::sin(static_cast<float>(i + 1));
      const lw::Tensor x = lw::Tensor(values.data(), kFloat, shape).to(where);
      return read(call(x, x.as_strided({shape[1]}, {1}), {.stream = stream}));
    };
    on(device(), ahead, vk::compile_only());
    const int compiled = spy.pipelines;
    for (const lw::Shape& shape : later) {
      SCOPED_TRACE(testing::PrintToString(shape));
      EXPECT_EQ(on(device(), shape), on({}, shape));
      EXPECT_EQ(spy.pipelines, compiled);
    }
  }

  /// Each is used once, and dropped.
  static void run_new_kernels(const lw::Tensor& x, int first, int count, lw::Stream stream = {}) {
    for (int k = first; k < first + count; ++k)
      lw::kernel("add", {"x"}, [k](auto x) { assign(x, x + k); })({x}, {.stream = stream});
  }

  Application application;
  vk::DeviceInfo info = application.info;
  std::optional<vk::AdoptedDevice> adopted;
};

TEST_F(Vulkan, ATensorIsABufferAndAnOffset) {
  const Application::Buffer buffer = application.make_buffer(8 * sizeof(float));
  auto* const values = static_cast<float*>(buffer.data);
  std::iota(values, values + 8, 0.0F);
  const lw::Tensor backward = vk::tensor(device(), {buffer.handle, 20}, kFloat, {3}, {-2});
  kIncrement({backward});
  lw::synchronize(device());
  EXPECT_EQ(Floats(values, values + 8), (Floats{0, 2, 2, 4, 4, 6, 6, 7}));
  EXPECT_EQ(read(backward.as_strided({}, {}, -2)), Floats{4});
  EXPECT_EQ(vk::locate(backward).buffer, buffer.handle);
  EXPECT_EQ(vk::locate(backward).offset, 20);
}

TEST(VulkanManual, TheExampleRuns) {
  using namespace lanewise;
  Application application;
  const VkInstance instance = application.info.instance;
  const VkPhysicalDevice physical_device = application.info.physical_device;
  const VkDevice vk_device = application.info.device;
  const VkQueue queue = application.info.queue;
  const uint32_t family = application.info.queue_family;
  VkPhysicalDeviceFeatures core_features{};
  VkPhysicalDeviceVulkan11Features vulkan11_features{};
  VkPhysicalDeviceVulkan12Features vulkan12_features{};
  const Application::Buffer halves = application.make_buffer(8);
  auto* const bits = static_cast<uint16_t*>(halves.data);
  std::fill_n(bits, 4, 0xD000);  // -32
  const VkBuffer buffer = halves.handle;
  const VkDeviceSize offset = 4;
  const int64_t rows = 1;
  const int64_t columns = 2;
  const VkCommandBuffer command_buffer = application.begin();

  const vulkan::Features features = vulkan::supported_features(instance, physical_device);
  features.enable(core_features, vulkan11_features, vulkan12_features);
  const vulkan::AdoptedDevice device(
      {instance, physical_device, vk_device, queue, family, features});
  const Tensor x = vulkan::tensor(device, {buffer, offset}, DType::Float16, {rows, columns});
  silu(x, {.out = x, .stream = vulkan::compile_only()});
  const vulkan::Recording recording(device, command_buffer);
  silu(x, {.out = x, .stream = recording});

  Application::end(command_buffer);
  application.run(command_buffer);
  EXPECT_EQ(std::vector(bits, bits + 4), (std::vector<uint16_t>{0xD000, 0xD000, 0x8000, 0x8000}));
}

TEST_F(Vulkan, ARecordingKeepsWhatTheLossHoldsBetweenItsKernels) {
  const lw::Tensor logits = put({0, -200});
  const lw::Tensor target = lw::cast(put({1}).as_strided({}, {}), lw::DType::Int32);
  const VkCommandBuffer commands = application.begin();
  const vk::Recording recording(device(), commands);
  const lw::Tensor loss = lw::cross_entropy(logits, target, {}, {.stream = recording});
  Application::end(commands);
  const List later{put({7}), put({7}), put({7})};
  vk::flush(device());
  application.run(commands);
  EXPECT_EQ(read(loss), Floats{200});
  for (const lw::Tensor& each : later) EXPECT_EQ(read(each), Floats{7});
}

TEST_F(Vulkan, AGapInAListStaysAGap) { EXPECT_FALSE(lw::Tensor().to(device()).view().present()); }

TEST_F(Vulkan, TheApplicationsCommandsFollowAFlush) {
  const Application::Buffer buffer = application.make_buffer(8);
  const List results{put({5}), put({1, 2})};
  kIncrement({results[1]});
  vk::flush(device());
  const vk::BufferOffset place = vk::locate(results[1]);
  const VkBufferCopy region{place.offset, 0, 8};
  const VkCommandBuffer commands = application.begin();
  vkCmdCopyBuffer(commands, place.buffer, buffer.handle, 1, &region);
  Application::end(commands);
  application.run(commands);
  EXPECT_EQ(read(vk::tensor(device(), {buffer.handle}, kFloat, {2})), (Floats{2, 3}));
}

TEST_F(Vulkan, BadPlacesAndStreamsAreRefused) {
  const VkBuffer buffer = application.make_buffer(1024).handle;
  const auto refused = expect_error<lw::ValueError>;
  refused("buffer is null", [&] { vk::tensor(device(), {}, kFloat, {1}); });
  refused("multiple of 4", [&] { vk::tensor(device(), {buffer, 2}, kFloat, {1}); });
  refused("leave a buffer", [&] { vk::tensor(device(), {buffer, 4}, kFloat, {256}); });
  refused("leave a buffer", [&] { vk::tensor(device(), {buffer, 0}, kFloat, {2}, {-1}); });
  refused("must be a Vulkan device", [&] { vk::tensor({}, {buffer}, kFloat, {1}); });
  refused("commands is null", [&] { vk::Recording(device(), VK_NULL_HANDLE); });
  refused("stream must be", [&] { kIncrement({put({1})}, {.stream = {this}}); });
  const vk::Recording recording(device(), application.begin());
  refused("to: stream is a Recording", [&] { put({1}).to({}, recording); });
  refused("is a Recording", [&] { lw::synchronize(device(), recording); });
  refused("stream must be", [&] { lw::synchronize(device(), {this}); });
  info.queue_family = 99;
  refused("queue_family is 99", [&] { vk::AdoptedDevice{info}; });
  info.queue = VK_NULL_HANDLE;
  refused("queue is null", [&] { vk::AdoptedDevice{info}; });
}

// The validation layers cannot see what a kernel reaches through an address.
TEST_F(Vulkan, CallsShareASubmissionAndBarriersPartThem) {
  const List xs{put({1}), put({2})};
  spy.commands.clear();
  kIncrement({xs[0]});
  kIncrement({xs});
  const lw::Tensor total = lw::norm(xs[0], 1);
  vk::flush(device());
  EXPECT_EQ(spy.commands,
            "BPD"
            "BUBPD"
            "BPDBPD"
            "BS");
  EXPECT_EQ(read(total), Floats{3});
}

TEST_F(Vulkan, ABufferLivesUntilItsWorkHasEnded) {
  const VkBuffer buffer = application.make_buffer(4).handle;
  std::shared_ptr<void> owner = std::make_shared<int>();
  const std::weak_ptr<void> watched = owner;
  kIncrement({vk::tensor(device(), {buffer}, kFloat, {1}, {}, std::move(owner))});
  EXPECT_FALSE(watched.expired());
  lw::synchronize(device());
  EXPECT_TRUE(watched.expired());
}

TEST_F(Vulkan, TheQueuesLockIsHeldAroundEachSubmission) {
  std::mutex mutex;
  info.queue_mutex = &mutex;
  int held = 0;
  const auto is_free = [&] { return std::unique_lock(mutex, std::try_to_lock).owns_lock(); };
  device();
  spy.on_submit = [&] { held += std::async(std::launch::async, is_free).get() ? 0 : 1; };
  EXPECT_EQ(read(put({1})), Floats{1});
  EXPECT_EQ(held, 2);
  EXPECT_TRUE(is_free());
}

TEST_F(Vulkan, KernelsAreCompiledAheadOfUse) {
  const lw::Tensor x = put({1});
  const int before = spy.pipelines;
  kIncrement({x}, {.stream = vk::compile_only()});
  EXPECT_EQ(spy.pipelines, before + 2);  // the call's own, and the general one
  EXPECT_EQ(read(x), Floats{1});
  kIncrement({put({1, 2, 3})});
  kIncrement({put(Floats(1 << 21))});
  const List list{x, put({1, 2, 3}).as_strided({2}, {2})};
  kIncrement({list});
  EXPECT_EQ(read(list[1].as_strided({3}, {1})), (Floats{2, 2, 4}));
  EXPECT_EQ(spy.pipelines, before + 2);
}

TEST_F(Vulkan, ABroadcastCompiledAheadServesOtherSizes) {
  const lw::Kernel scale = lw::kernel("scale", {"x", "w"}, [](auto x, auto w) { return x * w; });
  expect_served(
      [&](auto& x, auto& row, auto& options) {
        return scale({x, row}, options);
      },
      {1, 64}, {{2, 64}, {4, 64}, {9, 1}, {3, 2}, {300, 37}});
}

TEST_F(Vulkan, RowsCompiledAheadServeOtherSizes) {
  expect_served(
      [](auto& x, auto& row, auto& options) { return rms_norm(x, row, 1e-6, {}, options); },
      {16, 64}, {{1, 64}, {2, 64}, {4, 64}, {3, 2}, {2, 9001}});
  expect_served([](auto& x, auto&, auto& options) { return softmax(x, options); }, {4, 512},
                {{4, 1}, {4, 2}, {4, 3}, {4, 4}, {1, 513}, {2, 4097}});
}

TEST_F(Vulkan, BlocksAndColumnsCompiledAheadServeOtherSizes) {
  const lw::Kernel blocks =
      lw::kernel("blocks", {"x"}, [](auto x) { return x / sum(abs(x), lw::Group::block(32)); });
  expect_served([&](auto& x, auto&, auto& options) { return blocks({x}, options); }, {8, 64},
                {{1, 1}, {2, 4}, {4, 33}, {3, 5000}});
  const lw::Kernel columns =
      lw::kernel("columns", {"x"}, [](auto x) { return sum(x, lw::Group::axes({0})); });
  expect_served([&](auto& x, auto&, auto& options) { return columns({x}, options); }, {8, 64},
                {{1, 1}, {2, 4}, {4, 33}, {300, 5}});
}

TEST_F(Vulkan, ALargeCallAndOneCompiledAheadHaveKernelsOfTheirOwn) {
  const lw::Kernel scale = lw::kernel("scale", {"x", "w"}, [](auto x, auto w) { return x * w; });
  const auto compiles = [&](const lw::Shape& shape, lw::Stream stream = {}) {
    const int before = spy.pipelines;
    scale({lw::Tensor::empty(shape, kFloat, device()),
           lw::Tensor::empty({shape[1]}, kFloat, device())},
          {.stream = stream});
    return spy.pipelines - before;
  };
  device();
  EXPECT_EQ(compiles({1, 8}, vk::compile_only()), 2);
  EXPECT_EQ(compiles({2, (1 << 19) + 1}), 1);

  // The general kernel's table is written before it. One that is tuned to a tensor needs none.
  spy.commands.clear();
  EXPECT_EQ(compiles({2, 8}), 0);
  EXPECT_TRUE(spy.commands.ends_with("UBPD"));
  EXPECT_EQ(compiles({2, 8}, vk::compile_only()), 1);
  spy.commands.clear();
  EXPECT_EQ(compiles({2, 8}), 0);
  EXPECT_EQ(spy.commands, "BPD");
}

TEST_F(Vulkan, ItsStreamsNeverRunACallOnTheCpu) {
  Floats values{1, 2};
  const lw::Tensor x(values.data(), kFloat, {2});
  lw::AdamW optimizer({x});
  const lw::Tensor gradient = lw::relu(x);
  kIncrement({x}, {.stream = vk::compile_only()});
  optimizer.step(gradient, vk::compile_only());

  const vk::Recording recording(device(), application.begin());
  const auto refused = expect_error<lw::ValueError>;
  refused("increment: stream is a Vulkan Recording, but the tensors are on cpu",
          [&] { kIncrement({x}, {.stream = recording}); });
  refused("is a Vulkan Recording", [&] { optimizer.step(gradient, recording); });
  EXPECT_EQ(values, (Floats{1, 2}));
  EXPECT_EQ(read(optimizer.state("step")[0]), Floats{0});
}

TEST_F(Vulkan, ItsStreamsNeverCopyIntoATensor) {
  const vk::Recording recording(device(), application.begin());
  const auto refused = expect_error<lw::ValueError>;
  for (const lw::Device from : {lw::Device(), device()}) {
    for (const lw::Device to : {lw::Device(), device()}) {
      const lw::Tensor x = put({1, 2}).to(from);
      const lw::Tensor out = put({0, 0}).to(to);
      x.copy_to(out, vk::compile_only());
      refused("copy_to: out has shape", [&] { x.copy_to(put({0}), vk::compile_only()); });
      refused("copy_to: stream is a Recording", [&] { x.copy_to(out, recording); });
      EXPECT_EQ(read(out), (Floats{0, 0}));
      EXPECT_EQ(read(x.to(to, vk::compile_only())), (Floats{1, 2}));
    }
    refused("synchronize: stream is a Recording", [&] { lw::synchronize(from, recording); });
  }
}

TEST_F(Vulkan, DeadKernelsAreFreedOnceNothingCanRunThem) {
  constexpr int kSpare = 16;
  const lw::Tensor x = put({0});
  const VkCommandBuffer commands = application.begin();
  const vk::Recording recording(device(), commands);
  run_new_kernels(x, 1000, 1, recording);
  Application::end(commands);

  run_new_kernels(x, 1, kSpare + 6);
  EXPECT_EQ(spy.destroyed_pipelines, 0);  // their batch is still open
  lw::synchronize(device());
  EXPECT_EQ(spy.pipelines - spy.destroyed_pipelines, kSpare + 2);  // the recorded and the last
  application.run(commands);
  EXPECT_EQ(read(x), Floats{1253});  // 1000, and 1 to 22

  const int compiled = spy.pipelines;
  run_new_kernels(x, 10, 1);
  EXPECT_EQ(spy.pipelines, compiled);
  run_new_kernels(x, 1, 1);
  EXPECT_EQ(spy.pipelines, compiled + 1);
}

TEST_F(Vulkan, ARecordingKeepsItsTablesAndTensors) {
  const List recorded{put({0}), put({10, 20})};
  const lw::Tensor total = put({0}).as_strided({}, {});
  const VkCommandBuffer commands = application.begin();
  const vk::Recording recording(device(), commands);
  kIncrement({recorded}, {.stream = recording});
  {
    const List temporary = lw::relu(recorded, {.stream = recording});
    lw::norm(temporary, 1, false, {.out = total, .stream = recording});
  }
  Application::end(commands);
  EXPECT_EQ(read(recorded[0]), Floats{0});

  // These would take the temporary's memory, and they bind the same plan to other tables.
  const List others{put({7}), put({7, 7})};
  for (int replay = 1; replay <= 3; ++replay) {
    kIncrement({others});
    lw::synchronize(device());
    application.run(commands);
    EXPECT_EQ(read(total), Floats{30.0F + 3 * replay});
    EXPECT_EQ(read(others[1]), Floats(2, 7 + replay));
  }
}

TEST_F(Vulkan, AReplayedStepGivesTheCpusBits) {
  Floats start{1, -2, 3};
  Floats gradient{4e37F, 1e36F, -3e35F};
  const lw::ScalerOptions growing{.init_scale = 1e37F, .growth_interval = 2};
  lw::AdamW replayed({put(start)});
  lw::GradScaler scaler(device(), growing);
  const VkCommandBuffer commands = application.begin();
  const vk::Recording recording(device(), commands);
  replayed.step(put(gradient), scaler, recording);
  scaler.update(recording);
  Application::end(commands);

  lw::AdamW on_host({{start.data(), kFloat, {3}}});
  lw::GradScaler host_scaler({}, growing);
  for (int step = 0; step < 5; ++step) {
    application.run(commands);
    on_host.step(lw::Tensor(gradient.data(), kFloat, {3}), host_scaler);
    host_scaler.update();
  }
  EXPECT_EQ(read(replayed.state("step")[0]), Floats{5});
  EXPECT_EQ(read(replayed.params()[0]), start);
  EXPECT_EQ(read(scaler.scale()), Floats{4e37F});
}

TEST_F(Vulkan, TenThousandTensorsShareAnAllocationAndADispatch) {
  List tensors;
  for (int i = 0; i < 10000; ++i) {
    tensors.push_back(lw::Tensor::empty({1 + i % 100}, kFloat, device()));
  }
  const lw::Kernel fill = lw::kernel("fill", {"x"}, {"a"}, [](auto x, auto a) { assign(x, a); });
  std::vector<lw::Scalar> numbers;
  for (int i = 0; i < 10000; ++i) numbers.emplace_back(i);
  fill({tensors, numbers});
  EXPECT_EQ(std::ranges::count(spy.commands, 'D'), 1);
  EXPECT_LE(spy.allocations, 2);
  for (int i = 9999; i >= 0; i -= 101) EXPECT_EQ(read(tensors[i]), Floats(1 + i % 100, i));
}

TEST_F(Vulkan, DispatchesStayWithinTheLimitOnWorkgroups) {
  spy.most_workgroups = 3;
  const List xs{put(Floats(50000, 1)), put(Floats(9000, 2))};
  kIncrement({xs});
  EXPECT_EQ(read(lw::norm(xs, 1)), Floats{127000});
  EXPECT_EQ(spy.widest_dispatch, 3);
}

TEST_F(Vulkan, TheSourceForGpusRunsToo) {
  spy.poses_as_gpu = true;
  const lw::Tensor integers = lw::cast(put({-1.5, 2.5}), lw::DType::Int32);
  EXPECT_EQ(read(lw::cast(lw::cast(integers, lw::DType::Float64), kFloat)), (Floats{-1, 2}));
}

TEST_F(Vulkan, AMissingFeatureIsNamed) {
  const auto refused = expect_error<lw::DeviceError>;
  info.enabled = {.bufferDeviceAddress = true};
  refused("lacks the feature shaderInt64", [&] { device(); });
  info.enabled.shaderInt64 = true;
  const auto use = [&](lw::DType dtype) { kIncrement({lw::Tensor::empty({1}, dtype, device())}); };
  expect_error<lw::TypeError>("no float64 arithmetic", [&] { use(lw::DType::Float64); });
  refused("needs the feature storageBuffer16BitAccess", [&] { use(lw::DType::Float16); });
  refused("needs the feature storageBuffer8BitAccess", [&] { use(lw::DType::Int8); });
  const lw::Tensor wide = lw::cast(lw::norm(put({3, 4})), lw::DType::Float64);
  EXPECT_EQ(read(lw::cast(wide, kFloat)), Floats{5});
}

TEST_F(Vulkan, ExhaustedMemoryIsReportedAndWaitedFor) {
  const auto make = [&](int64_t count) { return lw::Tensor::empty({count}, kFloat, device()); };
  expect_error<lw::OutOfMemory>("past the allocation limit", [&] { make(int64_t{1} << 42); });
  constexpr int64_t kLarge = 20 << 20;
  lw::Tensor first = make(kLarge);
  spy.most_allocations = spy.allocations;
  expect_error<lw::OutOfMemory>("the device is out of memory", [&] { make(kLarge); });

  kIncrement({first.as_strided({1}, {1})});
  first = {};  // still in use by the device
  EXPECT_NO_THROW(make(kLarge));
}

TEST_F(Vulkan, ALostDeviceStaysLost) {
  const lw::Tensor x = put({1});
  kIncrement({x});
  spy.is_lost = true;
  expect_error<lw::DeviceError>("the device is lost", [&] { read(x); });
  spy.is_lost = false;
  expect_error<lw::DeviceError>("the device is lost", [&] { kIncrement({x}); });
}

TEST_F(Vulkan, ATensorMayOutliveItsDevice) {
  const lw::Tensor x = put({1});
  kIncrement({x});
  adopted.reset();
  expect_error<lw::DeviceError>("given back", [&] { kIncrement({x}); });
}

// So there is no end to them, though a process has only 224 names.
TEST_F(Vulkan, AnAdoptedDeviceTakesTheNameOfOneThatHasGone) {
  const lw::Device first = device();
  kIncrement({put({1})});
  adopted.reset();
  EXPECT_EQ(device(), first);
  const lw::Tensor x = put({1});
  kIncrement({x});
  EXPECT_EQ(read(x), Floats{2});

  adopted.reset();
  EXPECT_NE(device(), first);  // x still bears it
  expect_error<lw::DeviceError>("given back", [&] { kIncrement({x}); });
}

void write_twice_without_a_barrier() {
  Application application;
  const VkBuffer buffer = application.make_buffer(4).handle;
  const VkCommandBuffer commands = application.begin();
  vkCmdFillBuffer(commands, buffer, 0, 4, 1);
  vkCmdFillBuffer(commands, buffer, 0, 4, 2);
}

TEST(Dlpack, AnotherLibrarysExtensionDeviceIsNotTakenForVulkan) {
  constexpr int kExtension = 12;
  expect_error<lw::ValueError>("has no back end", [] { lw::Device::from_dlpack(kExtension, 0); });
  const lw::Device ours("vulkan:0");
  EXPECT_EQ(lw::Device::from_dlpack(ours.dlpack_type(), 0), ours);
}

TEST(ValidationDeathTest, AHazardEndsTheProcess) {
  if (std::getenv("VK_INSTANCE_LAYERS") == nullptr) GTEST_SKIP() << "no layer was asked for";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(write_twice_without_a_barrier(), testing::KilledBySignal(SIGTRAP), "");
}

}  // namespace
