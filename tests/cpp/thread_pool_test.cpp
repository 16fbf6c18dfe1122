// CPU work on a pool that the caller lends.
#include <gtest/gtest.h>

#include <atomic>
#include <cfenv>
#include <cmath>
#include <filesystem>
#include <thread>

#include "every_device.h"

namespace {

using Task = std::function<void(int)>;
constexpr int64_t kCount = 1 << 18;

void in_turn(int count, const Task& task) {
  for (int i = count; i-- > 0;) task(i);
}

/// The calling thread only waits, and the others round upward.
void on_new_threads(int count, const Task& task) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([&, i] {
      std::fesetround(FE_UPWARD);
      task(i);
      EXPECT_EQ(std::fegetround(), FE_UPWARD);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

Floats waves(float size) {
  Floats values(kCount);
  for (int i = 0; i < kCount; ++i) values[i] = size * std::sin(static_cast<float>(i));
  return values;
}

/// Three launches, which hand a total on through scratch.
Floats normalized(Floats values) {
  static const lw::Kernel normalize =
      lw::kernel("normalize", {"x"}, [](auto x) { return x / amax(abs(x)); });
  const lw::Tensor x(values.data(), lw::DType::Float32, {kCount});
  normalize({x}, {.out = x});
  return values;
}

Floats normalized_plainly(Floats values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  for (float& value : values) value /= largest;
  return values;
}

TEST(LentPool, OfAnyKindGivesTheSameBits) {
  const Floats x = waves(3);
  const auto only_one = [](int /*count*/, const Task& task) { task(0); };
  const auto cancelled = [](int /*count*/, const Task& /*task*/) {};
  using Pools = std::vector<lw::ThreadPoolScope::ParallelFor>;
  for (const auto& pool : Pools{in_turn, on_new_threads, only_one, cancelled}) {
    std::vector<int> counts;
    const lw::ThreadPoolScope scope(3, [&](int count, const Task& task) {
      counts.push_back(count);
      pool(count, task);
    });
    EXPECT_TRUE(normalized(x) == normalized_plainly(x));
    EXPECT_EQ(counts, (std::vector{3, 3}));
  }
}

TEST(LentPool, MayMakeAnotherCallOnTheThreadThatWaits) {
  const Floats outer = waves(3);
  const Floats inner = waves(70);
  int entered = 0;
  const lw::ThreadPoolScope scope(2, [&](int count, const Task& task) {
    ++entered;
    EXPECT_TRUE(normalized(inner) == normalized_plainly(inner));
    in_turn(count, task);
  });
  EXPECT_TRUE(normalized(outer) == normalized_plainly(outer));
  EXPECT_EQ(entered, 2);
}

TEST(LentPool, ThatThrowsLeavesTheLibraryUsable) {
  const Floats x = waves(3);
  bool is_full = true;
  const lw::ThreadPoolScope scope(2, [&](int count, const Task& task) {
    if (is_full) throw std::length_error("the queue is full");
    in_turn(count, task);
  });
  EXPECT_THROW(normalized(x), std::length_error);
  EXPECT_EQ(lw::get_num_threads(), 2);
  is_full = false;
  EXPECT_TRUE(normalized(x) == normalized_plainly(x));
}

TEST(LentPool, ReadsLongListsAndPassesOnTheirErrors) {
  const lw::Kernel add = lw::kernel("add", {"a", "b"}, [](auto a, auto b) { return a + b; });
  const lw::Tensor one = lw::Tensor::zeros({1}, lw::DType::Float32);
  const auto fetch = [](const void* tensor, size_t index) {
    EXPECT_EQ(lw::get_num_threads(), 1);
    if (index == 7) throw lw::ValueError("is lost");
    return static_cast<const lw::Tensor*>(tensor)->view();
  };
  const lw::Tensors list(&one, fetch, 3000, true, true);
  const lw::ThreadPoolScope scope(2, on_new_threads);
  EXPECT_EQ(refusal([&] { add({list, list}); }), "add: a[7] is lost");
}

TEST(LentPool, ServesOneThreadUntilTheEndOfTheScope) {
  const int usual = lw::get_num_threads();
  {
    const lw::ThreadPoolScope outer(usual + 2, in_turn);
    std::thread([&] { EXPECT_EQ(lw::get_num_threads(), usual); }).join();
    {
      const lw::ThreadPoolScope inner(1);
      EXPECT_EQ(lw::get_num_threads(), 1);
    }
    EXPECT_EQ(refusal([] { const lw::ThreadPoolScope scope(0, in_turn); }),
              "ThreadPoolScope: threads is 0, but must be from 1 to 1024");
    EXPECT_EQ(refusal([] { const lw::ThreadPoolScope scope(2); }),
              "ThreadPoolScope: parallel_for is empty, but threads is 2");
    EXPECT_EQ(lw::get_num_threads(), usual + 2);
  }
  EXPECT_EQ(lw::get_num_threads(), usual);
}

#if defined(__linux__)
TEST(LentPool, StartsNoThread) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  // More than any other test has made the library start.
  const lw::Tensor x = lw::Tensor::zeros({1 << 23}, lw::DType::Int8);
  const auto before = threads();
  const lw::ThreadPoolScope scope(256, in_turn);
  lw::relu(x, {.out = x});
  EXPECT_LE(threads(), before);
}
#endif

}  // namespace
