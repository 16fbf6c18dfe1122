// A decoder layer with an int8 cache, for one token at a time on any device.
#pragma once

#include <lanewise/lanewise.h>

#include <array>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <tuple>

namespace lw = lanewise;

inline constexpr int64_t kHeads = 4;
inline constexpr int64_t kHead = 16;  // the width of one
inline constexpr int64_t kWidth = kHeads * kHead;
inline constexpr int64_t kHidden = 96;
inline constexpr int64_t kContext = 256;
inline constexpr double kEps = 1e-6;

/// As Tensor::as_strided, but it allocates nothing, and lasts only as long as the two lists.
inline lw::View view(const lw::Tensor& tensor, std::initializer_list<int64_t> shape,
                     std::initializer_list<int64_t> strides, int64_t offset = 0) {
  lw::View part = tensor.view();
  part.data = static_cast<std::byte*>(part.data) + offset * lw::size_of(part.dtype);
  part.shape = shape.begin();
  part.strides = strides.begin();
  part.rank = static_cast<int16_t>(shape.size());
  return part;
}

class Decoder {
 public:
  /// The runtime's allocator.
  using Make = std::function<lw::Tensor(const lw::Shape&, lw::DType)>;

  explicit Decoder(Make make) : make_(std::move(make)) {}

  /// Adds the layer's output to `x`, the token at `position`.
  void step(int64_t position, lw::Stream stream = {}) const {
    lw::rms_norm(x, attention_norm, kEps, {}, {.out = normed_, .stream = stream});
    project(to_qkv, normed_, qkv_, stream);
    rotate_and_store(position, stream);
    attend(position + 1, stream);
    project(to_output, attended_, update_, stream);

    lw::rms_norm(update_, mlp_norm, kEps, {.residual = x, .sum = x},
                 {.out = normed_, .stream = stream});
    project(to_gate_and_up, normed_, gate_and_up_, stream);
    lw::swiglu(gate_and_up_, {}, {.out = hidden_, .stream = stream});
    project(down, hidden_, update_, stream);
    add_({x, update_}, {.out = x, .stream = stream});
  }

 private:
  Make make_;
  lw::Tensor floats(const lw::Shape& shape) const { return make_(shape, lw::DType::Float32); }

 public:
  const lw::Tensor x = floats({kWidth});
  const lw::Tensor attention_norm = floats({kWidth});
  const lw::Tensor to_qkv = floats({3 * kWidth, kWidth});
  const lw::Tensor to_output = floats({kWidth, kWidth});
  const lw::Tensor mlp_norm = floats({kWidth});
  const lw::Tensor to_gate_and_up = floats({2 * kHidden, kWidth});
  const lw::Tensor down = floats({kWidth, kHidden});
  const lw::Tensor cos = floats({kContext, kHead});
  const lw::Tensor sin = floats({kContext, kHead});
  /// The cache: the keys' heads and then the values', with a scale for each row.
  const lw::Tensor codes = make_({2 * kHeads, kContext, kHead}, lw::DType::Int8);
  const lw::Tensor scales = floats({2 * kHeads, kContext});

 private:
  /// A runtime would use its own matrix product here.
  void project(const lw::Tensor& matrix, const lw::Tensor& vector, const lw::Tensor& out,
               lw::Stream stream) const {
    dot_({matrix, vector}, {.out = view(out, {out.size(), 1}, {1, 1}), .stream = stream});
  }

  void rotate_and_store(int64_t position, lw::Stream stream) const {
    const int64_t row = position * kHead;
    lw::rope(queries_and_keys_, view(cos, {kHead}, {1}, row), view(sin, {kHead}, {1}, row), false,
             {.out = queries_and_keys_, .stream = stream});
    to_int8_(
        std::array<lw::Argument, 1>{keys_and_values_},
        std::array<lw::Tensors, 2>{view(codes, {2 * kHeads, kHead}, {kContext * kHead, 1}, row),
                                   view(scales, {2 * kHeads, 1}, {kContext, 1}, position)},
        {.stream = stream});
  }

  void attend(int64_t length, lw::Stream stream) const {
    const auto so_far = {kHeads, length, kHead};
    const auto in_cache = {kContext * kHead, kHead, int64_t{1}};
    const auto each_row = {kHeads, length, int64_t{1}};
    const auto by_head = {kContext, int64_t{1}, int64_t{1}};
    const lw::View scores = view(scores_, each_row, by_head);

    score_({queries_, view(codes, so_far, in_cache), view(scales, each_row, by_head)},
           {.out = scores, .stream = stream});
    lw::softmax(view(scores_, {kHeads, length}, {kContext, 1}),
                {.out = view(scores_, {kHeads, length}, {kContext, 1}), .stream = stream});
    mix_({scores, view(codes, so_far, in_cache, kHeads * kContext * kHead),
          view(scales, each_row, by_head, kHeads * kContext)},
         {.out = view(attended_, {kHeads, 1, kHead}, {kHead, kHead, 1}), .stream = stream});
  }

  const lw::Tensor normed_ = floats({kWidth});
  const lw::Tensor qkv_ = floats({3 * kWidth});
  const lw::Tensor queries_ = qkv_.as_strided({kHeads, 1, kHead}, {kHead, kHead, 1});
  const lw::Tensor queries_and_keys_ = qkv_.as_strided({2 * kHeads, kHead}, {kHead, 1});
  const lw::Tensor keys_and_values_ = qkv_.as_strided({2 * kHeads, kHead}, {kHead, 1}, kWidth);
  const lw::Tensor scores_ = floats({kHeads, kContext});
  const lw::Tensor attended_ = floats({kWidth});
  const lw::Tensor update_ = floats({kWidth});
  const lw::Tensor gate_and_up_ = floats({2 * kHidden});
  const lw::Tensor hidden_ = floats({kHidden});

  const lw::Kernel add_ = lw::kernel("add", {"a", "b"}, [](auto a, auto b) { return a + b; });
  const lw::Kernel dot_ =
      lw::kernel("dot", {"a", "b"}, [](auto a, auto b) { return sum(a * b, lw::kRow); });
  const lw::Kernel to_int8_ = lw::kernel("to_int8", {"x"}, [](auto x) {
    const auto scale = max(amax(abs(x), lw::kRow), 1e-12) / 127;
    return std::tuple(quantize(x, scale, 0, lw::DType::Int8), scale);
  });
  const lw::Kernel score_ =
      lw::kernel("score", {"query", "codes", "scale"}, [](auto query, auto codes, auto scale) {
        return sum(query * dequantize(codes, scale, 0), lw::kRow) / std::sqrt(kHead);
      });
  const lw::Kernel mix_ =
      lw::kernel("mix", {"weight", "codes", "scale"}, [](auto weight, auto codes, auto scale) {
        return sum(weight * dequantize(codes, scale, 0), lw::Group::axis(-2));
      });
};
