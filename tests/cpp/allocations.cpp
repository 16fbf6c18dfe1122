// Warm calls allocate nothing. This program counts each thread's allocations, the C library's too.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "decoder.h"

namespace {
thread_local int64_t allocations = 0;
}

// Every form of operator new ends in one of these. The names before them are glibc's.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void* __libc_malloc(size_t size);
extern "C" void* __libc_memalign(size_t alignment, size_t size);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

extern "C" void* malloc(size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}
extern "C" void* aligned_alloc(size_t alignment, size_t size) noexcept {
  ++allocations;
  return __libc_memalign(alignment, size);
}

namespace {

template <class Work>
int64_t allocations_in(Work work) {
  const int64_t before = allocations;
  work();
  return allocations - before;
}

lw::Tensor zeros(const lw::Shape& shape, lw::DType dtype = lw::DType::Float32) {
  return lw::Tensor::zeros(shape, dtype);
}

class Allocations : public testing::Test {
  const lw::ThreadPoolScope all_work_on_this_thread_{1};
};

TEST_F(Allocations, OfTheLibraryAreCounted) {
  const lw::Tensor x = zeros({4});
  lw::softmax(x);
  EXPECT_GT(allocations_in([&] { lw::softmax(x); }), 0);
}

TEST_F(Allocations, NoneInADecodeStepWhileTheLengthGrows) {
  const Decoder layer(zeros);
  constexpr int64_t kWarm = 10;
  layer.step(kContext - 1);
  for (int64_t position = 0; position < kWarm; ++position) layer.step(position);
  for (int64_t position = kWarm; position < kContext; ++position)
    EXPECT_EQ(allocations_in([&] { layer.step(position); }), 0) << "at " << position;
}

TEST_F(Allocations, NoneWhileLongRowsGrow) {
  constexpr int64_t kLongest = 40000;
  const lw::Tensor x = zeros({2, kLongest});
  const lw::Tensor y = zeros({2, kLongest});
  const auto call = [&](int64_t length) {
    const auto shape = {int64_t{2}, length};
    lw::softmax(view(x, shape, {kLongest, 1}), {.out = view(y, shape, {kLongest, 1})});
    lw::swiglu(view(x, {length}, {1}), view(x, {length}, {1}), {.out = view(y, {length}, {1})});
  };
  for (const int64_t length : {kLongest, int64_t{8192}}) {  // too long for registers, and not
    for (int64_t less = 0; less < 5; ++less) call(length - less);
  }
  for (int64_t length = 2; length < kLongest; length += 1 + length / 16)
    EXPECT_EQ(allocations_in([&] { call(length); }), 0) << "at " << length;
}

TEST_F(Allocations, NoneWhileShapesAlternate) {
  // Those of the second are too many to keep their plans.
  for (const int64_t shapes : {3, 20}) {
    const lw::Tensor x = zeros({shapes, 64});
    const lw::Tensor y = zeros({shapes, 64});
    const lw::Tensor sum = zeros({shapes, 64});
    const auto round = [&] {
      for (int64_t rows = 1; rows <= shapes; ++rows) {
        const auto shape = {rows, int64_t{64}};
        lw::rms_norm(view(x, shape, {64, 1}), {}, 1e-6, {}, {.out = view(y, shape, {64, 1})});
        lw::rms_norm(view(x, shape, {64, 1}), {}, 1e-6,
                     {.residual = view(sum, shape, {64, 1}), .sum = view(sum, shape, {64, 1})},
                     {.out = view(y, shape, {64, 1})});
        lw::gelu(view(x, {rows, 32}, {1, shapes}), "tanh", {.out = view(y, {rows, 32}, {64, 1})});
      }
    };
    round();
    round();
    EXPECT_EQ(allocations_in(round), 0) << shapes << " shapes";
  }
}

TEST_F(Allocations, NoneInARunOnQuantizedOperands) {
  const lw::Kernel copy = lw::kernel("copy", {"x"}, [](auto x) { return x; });
  const std::array<lw::Tensor, 2> tensors{zeros({4, 64}), zeros({4, 64}, lw::DType::Int8)};
  const lw::Quantized codes(tensors[1], 0.5, 0);
  const std::array<lw::Operand, 1> in{tensors[0]};
  const std::array<lw::Operand, 1> out{codes};
  lw::run(copy, in, out);
  EXPECT_EQ(allocations_in([&] { lw::run(copy, in, out); }), 0);
}

TEST(AllocationsOfTheCaller, NoneOnTheLibrarysPool) {
  const lw::Tensor x = zeros({64, 4096});
  const auto call = [&] { lw::softmax(x, {.out = x}); };
  for (const int threads : {2, 0}) {
    lw::set_num_threads(threads);
    call();
    EXPECT_EQ(dlerror(), nullptr);
    call();
    EXPECT_EQ(allocations_in(call), 0) << threads << " threads";
  }
}

TEST_F(Allocations, NoneOnALentPool) {
  const lw::Tensor x = zeros({1 << 18});
  int tasks = 0;
  const auto call = [&] {
    const lw::ThreadPoolScope scope(4, [&](int count, const std::function<void(int)>& task) {
      for (int i = 0; i < count; ++i, ++tasks) task(i);
    });
    lw::relu(x, {.out = x});
  };
  call();
  EXPECT_EQ(allocations_in(call), 0);
  EXPECT_EQ(tasks, 8);
}

}  // namespace
