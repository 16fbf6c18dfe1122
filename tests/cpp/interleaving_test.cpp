// Many views of one tensor: the overlap check misses no pair, and tries few.
#include "plan/interleaving.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "lanewise/lanewise.h"
#include "plan/overlap.h"

namespace lanewise {
namespace {

using Views = std::vector<Tensor>;
using Pairs = std::set<std::pair<size_t, size_t>>;

uint64_t address_of(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data()); }

/// The first `written` of the views are written. No stride is negative.
Pairs close_pairs(const Views& views, size_t written) {
  std::vector<PlacedTensor> placed;
  for (const Tensor& x : views)
    placed.push_back({x.view(), address_of(x), placed.size() < written});
  Pairs pairs;
  for_each_close_pair(placed, [&](size_t a, size_t b) { EXPECT_TRUE(pairs.emplace(a, b).second); });
  return pairs;
}

TEST(Interleaving, NoPairThatMeetsIsMissed) {
  std::mt19937 random(1);
  const auto below = [&](int bound) { return static_cast<int64_t>(random() % bound); };
  const Tensor memory = Tensor::empty({4000}, DType::Int16);
  size_t meeting = 0, left_out = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const int64_t period = 20 + below(100);
    Views views;
    for (int k = 0; k < 8; ++k) {
      const Shape strides{period * (1 + below(2)), 1 + below(9), 1 + below(2)};
      views.push_back(
          memory.as_strided({1 + below(4), 1 + below(2), 1 + below(3)}, strides, below(300)));
    }
    const Pairs pairs = close_pairs(views, 5);
    for (size_t a = 0; a < 5; ++a) {
      for (size_t b = a + 1; b < views.size(); ++b) {
        const bool meet = overlap(views[a].view(), address_of(views[a]), views[b].view(),
                                  address_of(views[b])) != Overlap::No;
        ASSERT_TRUE(!meet || pairs.contains({a, b})) << "trial " << trial;
        meeting += meet ? 1 : 0;
        left_out += pairs.contains({a, b}) ? 0 : 1;
      }
    }
  }
  EXPECT_GT(meeting, 3000U);
  EXPECT_GT(left_out, 3000U);
}

TEST(Interleaving, SlicesOfOneTensorMakeNoMorePairsThanSlices) {
  constexpr int64_t kCount = 400;
  const Tensor a = Tensor::empty({4, kCount, 6}, DType::Float32);
  const auto slices = [&](const Shape& shape, const Shape& strides, auto offset_of) {
    Views views;
    for (int64_t i = 0; i < kCount; ++i)
      views.push_back(a.as_strided(shape, strides, offset_of(i)));
    return views;
  };
  const auto rows = [](int64_t i) { return 6 * i; };
  const Views even = slices({4, 3}, {6 * kCount, 2}, rows);  // a[:, i, ::2]
  Views and_a_long_one = even;
  and_a_long_one.push_back(a.as_strided({4, kCount, 3}, {6 * kCount, 6, 2}, 1));  // a[..., 1::2]
  Views twice = even;
  twice.insert(twice.end(), even.begin(), even.end());
  // a.view(4, 20, 6, 20)[:, i // 20, :, i % 20]
  const auto cells = [](int64_t i) { return i / 20 * 120 + i % 20; };

  EXPECT_EQ(close_pairs(even, kCount).size(), 0U);
  EXPECT_EQ(close_pairs(and_a_long_one, kCount).size(), 0U);
  EXPECT_EQ(close_pairs(twice, kCount).size(), size_t{kCount});
  EXPECT_EQ(close_pairs(slices({4, 6}, {6 * kCount, 20}, cells), kCount).size(), 0U);
  EXPECT_EQ(close_pairs(slices({3, 6}, {6 * kCount + 6, 1}, rows), kCount).size(),
            0U);  // diagonals
}

// Trying every pair of these would take hours.
TEST(Interleaving, ACallOnManySlicesEnds) {
  constexpr int64_t kCount = 100'000;
  const Tensor a = Tensor::zeros({2, kCount, 4}, DType::Float32);
  Views even, odd;
  for (int64_t i = 0; i < kCount; ++i) {
    even.push_back(a.as_strided({2, 2}, {4 * kCount, 2}, 4 * i));
    odd.push_back(a.as_strided({2, 2}, {4 * kCount, 2}, 4 * i + 1));
  }
  sigmoid_(even);
  threshold(even, 1, 3, {.out = odd});
  const std::span values(static_cast<const float*>(a.data()), a.size());
  EXPECT_EQ(std::ranges::count(values, 0.5F), 4 * kCount);
  EXPECT_EQ(std::ranges::count(values, 3.0F), 4 * kCount);

  odd.back() = even[kCount / 2];
  EXPECT_THROW(relu(even, {.out = odd}), ValueError);
  even.push_back(even[7]);
  EXPECT_THROW(relu_(even), ValueError);
}

}  // namespace
}  // namespace lanewise
