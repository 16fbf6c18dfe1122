// Runs a Decoder with random weights, and checks each token against plain loops in double.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "decoder.h"

namespace plain {

using Vector = std::vector<double>;

template <class Element = float>
Vector read(const lw::Tensor& tensor) {
  std::vector<Element> values(tensor.size());
  tensor.copy_to(lw::Tensor(values.data(), tensor.dtype(), tensor.shape()));
  return {values.begin(), values.end()};
}

inline void fill(const lw::Tensor& tensor, const std::function<double(int64_t)>& element) {
  std::vector<float> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = static_cast<float>(element(i));
  lw::Tensor(values.data(), lw::DType::Float32, tensor.shape()).copy_to(tensor);
}

inline double angle(int64_t position, int64_t i) {
  return position * std::pow(10000.0, -2.0 * (i % (kHead / 2)) / kHead);
}

inline Vector rms_norm(Vector x, const Vector& weight) {
  const double rms =
      std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / kWidth + kEps);
  for (int i = 0; i < kWidth; ++i) x[i] *= weight[i] / rms;
  return x;
}

/// sums + matrix * x
inline Vector product(const Vector& matrix, const Vector& x, Vector sums = {}) {
  sums.resize(matrix.size() / x.size());
  for (size_t i = 0; i < matrix.size(); ++i) sums[i / x.size()] += matrix[i] * x[i % x.size()];
  return sums;
}

/// The queries, the keys and the values.
inline Vector heads(const Decoder& layer, const Vector& x, int64_t position) {
  Vector qkv = product(read(layer.to_qkv), rms_norm(x, read(layer.attention_norm)));
  for (int64_t i = 0; i < 2 * kWidth; ++i) {
    if (i % kHead >= kHead / 2) continue;
    const double turn = angle(position, i);
    const double a = qkv[i];
    const double b = qkv[i + kHead / 2];
    qkv[i] = a * std::cos(turn) - b * std::sin(turn);
    qkv[i + kHead / 2] = b * std::cos(turn) + a * std::sin(turn);
  }
  return qkv;
}

/// `cache` has each token's keys and values.
inline Vector attend(const Vector& queries, const std::vector<Vector>& cache) {
  Vector mixed(kWidth);
  for (int64_t first = 0; first < kWidth; first += kHead) {
    double total = 0;
    for (const Vector& token : cache) {
      double score = 0;
      for (int64_t i = first; i < first + kHead; ++i) score += queries[i] * token[i];
      const double weight = std::exp(score / std::sqrt(kHead));
      total += weight;
      for (int64_t i = first; i < first + kHead; ++i) mixed[i] += weight * token[kWidth + i];
    }
    for (int64_t i = first; i < first + kHead; ++i) mixed[i] /= total;
  }
  return mixed;
}

inline Vector add_mlp(const Decoder& layer, const Vector& x) {
  const Vector both = product(read(layer.to_gate_and_up), rms_norm(x, read(layer.mlp_norm)));
  Vector hidden(kHidden);
  for (int i = 0; i < kHidden; ++i)
    hidden[i] = both[i] / (1 + std::exp(-both[i])) * both[kHidden + i];
  return product(read(layer.down), hidden, x);
}

}  // namespace plain

/// `step` runs the layer for a position, to its end. True if all is right.
inline bool check(const Decoder& layer, int64_t tokens, const std::function<void(int64_t)>& step) {
  using namespace plain;
  std::mt19937 generator(1);
  const auto normal = [&](int64_t) { return std::normal_distribution()(generator); };
  for (const lw::Tensor& norm : {layer.attention_norm, layer.mlp_norm}) fill(norm, normal);
  for (const lw::Tensor& matrix : {layer.to_qkv, layer.to_output, layer.to_gate_and_up, layer.down})
    fill(matrix, [&](int64_t i) { return normal(i) / std::sqrt(matrix.shape()[1]); });
  fill(layer.cos, [](int64_t i) { return std::cos(angle(i / kHead, i)); });
  fill(layer.sin, [](int64_t i) { return std::sin(angle(i / kHead, i)); });

  int wrong = 0;
  const auto expect = [&](double found, double wanted, double allowed) {
    wrong += std::abs(found - wanted) <= allowed + 1e-4 ? 0 : 1;
  };
  std::vector<Vector> cache;
  for (int64_t position = 0; position < tokens; ++position) {
    fill(layer.x, normal);
    const Vector x = read(layer.x);
    step(position);

    // A tie may round either way, so the loops go on from the codes, once those are found near.
    const Vector qkv = heads(layer, x, position);
    Vector stored = read<int8_t>(
        layer.codes.as_strided({2 * kHeads, kHead}, {kContext * kHead, 1}, position * kHead));
    const Vector scales = read(layer.scales.as_strided({2 * kHeads}, {kContext}, position));
    for (int64_t head = 0; head < 2 * kHeads; ++head) {
      double largest = 0;
      for (int64_t i = head * kHead; i < (head + 1) * kHead; ++i) {
        stored[i] *= scales[head];
        expect(stored[i], qkv[kWidth + i], scales[head] / 2);
        largest = std::max(largest, std::abs(qkv[kWidth + i]));
      }
      expect(scales[head] * 127, largest, 0);
    }
    cache.push_back(stored);

    const Vector wanted = add_mlp(layer, product(read(layer.to_output), attend(qkv, cache), x));
    const Vector found = read(layer.x);
    for (int i = 0; i < kWidth; ++i) expect(found[i], wanted[i], 0);
  }
  std::printf("%d tokens on %s: %d numbers are wrong.\n", static_cast<int>(tokens),
              layer.x.device().str().c_str(), wrong);
  return wrong == 0;
}
