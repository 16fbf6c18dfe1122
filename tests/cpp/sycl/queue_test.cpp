// Calls on the caller's sycl::queue, with the caller's memory.
#include <gtest/gtest.h>
#include <lanewise/lanewise.h>
#include <lanewise/sycl.h>

#include <chrono>
#include <future>
#include <sycl/ext/oneapi/experimental/graph.hpp>
#include <sycl/properties/queue_properties.hpp>
#include <sycl/queue.hpp>
#include <sycl/usm.hpp>
#include <thread>

namespace lw = lanewise;

namespace {

using Floats = std::vector<float>;

const lw::Kernel kScaleAndSum =
    lw::kernel("scale_and_sum", {"x"}, {"factor"}, [](auto x, auto factor) {
      assign(x, x * factor);
      return sum(x);
    });

/// Holds back the work that depends on it until it is opened.
class Gate {
 public:
  explicit Gate(sycl::queue& queue)
      : event(queue.submit([&](sycl::handler& handler) {
          handler.host_task([opened = opened_.get_future().share()] { opened.wait(); });
        })) {}

  /// First gives work that failed to wait the time to run.
  void open() {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    opened_.set_value();
  }

 private:
  std::promise<void> opened_;

 public:
  const sycl::event event;
};

class CallersQueue : public testing::TestWithParam<bool> {
 protected:
  static constexpr int64_t kCount = 30000;

  static sycl::queue new_queue() {
    const sycl::device device = sycl::device::get_devices().at(0);
    return GetParam() ? sycl::queue(device, sycl::property::queue::in_order())
                      : sycl::queue(device);
  }

  /// The caller's own memory.
  lw::Tensor filled(int64_t count, float value) {
    const std::shared_ptr<float> memory(sycl::malloc_device<float>(count, queue),
                                        [queue = queue](float* data) { sycl::free(data, queue); });
    queue.memcpy(memory.get(), Floats(count, value).data(), count * sizeof(float)).wait();
    return {memory.get(), lw::DType::Float32, {count}, {}, device, memory};
  }

  Floats read(const lw::Tensor& tensor) {
    Floats values(tensor.size());
    queue.memcpy(values.data(), tensor.data(), values.size() * sizeof(float)).wait();
    return values;
  }

  lw::Device device{"sycl:0"};
  sycl::queue queue = new_queue();
};

TEST_P(CallersQueue, TheManualsExampleRuns) {
  constexpr int64_t count = 3;
  const lw::Tensor memory = filled(count, -100);
  void* const data = memory.data();

  const lanewise::Device device = lanewise::sycl_device({&queue});
  const lanewise::Tensor x(data, lanewise::DType::Float32, {count}, {}, device);
  lanewise::gelu(x, "none", {.out = x, .stream = {&queue}});

  queue.wait();
  EXPECT_EQ(read(x), Floats(count, 0));
}

TEST_P(CallersQueue, ACallLiesBetweenEarlierAndLaterWork) {
  const std::vector<lw::Tensor> list{filled(kCount, 0), filled(5, 1)};
  const lw::Tensor total = filled(1, 0);
  const Floats twos(kCount, 2);
  Floats scaled(kCount);
  float sum = 0;
  kScaleAndSum({list, 1.0}, {.out = total, .stream = {&queue}});  // compiles

  Gate gate(queue);
  queue.memcpy(list[0].data(), twos.data(), kCount * sizeof(float), gate.event);
  kScaleAndSum({list, 3.0}, {.out = total, .stream = {&queue}});
  // Intel's queue::memcpy would overtake any barrier that waits for a host task.
  queue.submit([&](sycl::handler& handler) {
    handler.memcpy(scaled.data(), list[0].data(), kCount * sizeof(float));
  });
  queue.submit([&](sycl::handler& handler) { handler.memcpy(&sum, total.data(), sizeof(float)); });
  gate.open();
  lw::synchronize(device, {&queue});

  EXPECT_EQ(scaled, Floats(kCount, 6));
  EXPECT_EQ(sum, 2 * kCount + 5);
}

TEST_P(CallersQueue, CallsAheadOfTheDeviceKeepTheirOwnTables) {
  constexpr int kCalls = 20;
  std::vector<std::vector<lw::Tensor>> lists(kCalls);
  std::vector<lw::Tensor> totals;
  for (int call = 0; call < kCalls; ++call) {
    for (int k = 0; k < 2 + call % 7; ++k) lists[call].push_back(filled(100, 1));
    totals.push_back(filled(1, 0));
  }
  Gate gate(queue);
  for (int call = 0; call < kCalls; ++call) {
    kScaleAndSum({lists[call], call}, {.out = totals[call], .stream = {&queue}});
  }
  gate.open();
  queue.wait();

  for (int call = 0; call < kCalls; ++call) {
    EXPECT_EQ(read(lists[call].back()), Floats(100, call));
    EXPECT_EQ(read(totals[call])[0], 100 * lists[call].size());
  }
}

TEST_P(CallersQueue, OneQueueDoesNotHoldUpAnother) {
  sycl::queue stalled = new_queue();
  const std::vector<lw::Tensor> early{filled(kCount, 1), filled(1, 1)};
  const std::vector<lw::Tensor> late{filled(kCount, 2), filled(1, 2)};
  const std::array totals{filled(1, 0), filled(1, 0)};
  Gate gate(stalled);
  kScaleAndSum({late, 5.0}, {.out = totals[1], .stream = {&stalled}});
  kScaleAndSum({early, 3.0}, {.out = totals[0], .stream = {&queue}});
  queue.wait();
  EXPECT_EQ(read(totals[0])[0], kCount + 1);
  gate.open();
  stalled.wait();

  EXPECT_EQ(read(totals[1])[0], 2 * kCount + 2);
  EXPECT_EQ(read(early[0]), Floats(kCount, 3));
  EXPECT_EQ(read(late[0]), Floats(kCount, 10));
}

TEST_P(CallersQueue, CallsWithoutAStreamTakeTurnsWithIt) {
  const std::vector<lw::Tensor> list{filled(kCount, 1), filled(1, 1)};
  const std::array totals{filled(1, 0), filled(1, 0), filled(1, 0)};
  sycl::queue other = new_queue();
  Gate gate(queue);
  kScaleAndSum({list, 2.0}, {.out = totals[0], .stream = {&queue}});
  kScaleAndSum({list, 3.0}, {.out = totals[1]});
  kScaleAndSum({list, 5.0}, {.out = totals[2], .stream = {&other}});
  gate.open();
  lw::synchronize(device);

  EXPECT_EQ(read(totals[1])[0], 2 * (kCount + 1));
  EXPECT_EQ(read(totals[2])[0], 6 * (kCount + 1));
}

TEST_P(CallersQueue, FreeingATensorWaitsForItsCalls) {
  const lw::Tensor out = filled(kCount, 0);
  lw::Tensor own = filled(kCount, -4).to(lw::Device()).to(device);
  Gate gate(queue);
  lw::abs(own, {.out = out, .stream = {&queue}});
  const std::jthread opener([&] { gate.open(); });
  own = {};
  EXPECT_EQ(gate.event.get_info<sycl::info::event::command_execution_status>(),
            sycl::info::event_command_status::complete);
  EXPECT_EQ(read(out), Floats(kCount, 4));
}

TEST_P(CallersQueue, AGraphReplaysACall) {
  const std::vector<lw::Tensor> list{filled(kCount, 1), filled(1, 1)};
  const std::vector<lw::Tensor> others{filled(7, 1), filled(9, 1)};
  const lw::Tensor total = filled(1, 0);
  sycl::ext::oneapi::experimental::command_graph graph(queue);
  graph.begin_recording(queue);
  kScaleAndSum({list, 2.0}, {.out = total, .stream = {&queue}});
  EXPECT_THROW(total.to(lw::Device(), {&queue}), lw::ValueError);
  graph.end_recording();
  EXPECT_EQ(read(list[0]), Floats(kCount, 1));

  const auto replay = graph.finalize();
  for (int round = 0; round < 3; ++round) {
    kScaleAndSum({others, 7.0}, {.out = total, .stream = {&queue}});
    queue.ext_oneapi_graph(replay).wait();
  }
  EXPECT_EQ(read(list[0]), Floats(kCount, 8));
  EXPECT_EQ(read(total)[0], 4 * (kCount + 1));
}

TEST_P(CallersQueue, AnotherContextIsRefused) {
  sycl::queue foreign(sycl::context(queue.get_device()), queue.get_device());
  const lw::Tensor x = filled(4, -1);
  EXPECT_THROW(lw::abs(x, {.out = x, .stream = {&foreign}}), lw::ValueError);
  EXPECT_THROW(lw::synchronize(device, {&foreign}), lw::ValueError);
  EXPECT_EQ(read(x), Floats(4, -1));
}

TEST_P(CallersQueue, AnotherContextBecomesADeviceOfItsOwn) {
  EXPECT_EQ(lw::sycl_device({&queue}), device);
  EXPECT_THROW(lw::sycl_device({}), lw::ValueError);
  const lw::Tensor outsider = filled(1, 0);

  queue = sycl::queue(sycl::context(queue.get_device()), queue.get_device());
  sycl::queue sibling(queue.get_context(), queue.get_device());
  device = lw::sycl_device({&queue});
  EXPECT_EQ(lw::sycl_device({&sibling}), device);
  const std::vector<lw::Tensor> list{filled(kCount, 1), filled(1, 1)};
  const lw::Tensor total = filled(1, 0);
  EXPECT_THROW(kScaleAndSum({list, 2.0}, {.out = outsider, .stream = {&queue}}), lw::ValueError);
  kScaleAndSum({list, 2.0}, {.out = total, .stream = {&queue}});
  queue.wait();
  EXPECT_EQ(read(list[0]), Floats(kCount, 2));
  EXPECT_EQ(read(total)[0], kCount + 1);
}

INSTANTIATE_TEST_SUITE_P(Sycl, CallersQueue, testing::Bool(),
                         [](const auto& test) { return test.param ? "InOrder" : "OutOfOrder"; });

}  // namespace
