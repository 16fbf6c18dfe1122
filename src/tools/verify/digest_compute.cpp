// Digests from the oracle.
//
// Rounding is monotonic, so a run of inputs whose two ends give the same result gives it
// throughout, and adds that result times the run's total weight. Most inputs lie in such runs.
#include <stdexcept>

#include "tools/verify/number.h"
#include "tools/verify/thread_pool.h"

namespace lanewise::verify {
namespace {

// Blocks are aligned, so none holds both signs, and an infinity only ever starts one.
constexpr uint64_t kBlockSize = 1 << 14;
constexpr uint64_t kBlocksPerStep = 1 << 10;
constexpr uint32_t kShortestRun = 32;

/// Consecutive inputs, and what every cast needs to know about them.
class Block {
 public:
  void reset(uint64_t begin, uint64_t end) {
    first_ = static_cast<uint32_t>(begin);
    size_ = static_cast<uint32_t>(end - begin);
    for (uint32_t i = 0; i < size_; ++i) {
      noise_[i] = noise_word(0, 0, first_ + i);
      weight_before_[i + 1] = weight_before_[i] + digest_weight(first_ + i);
    }
  }

  uint64_t digest(const Cast& cast) const {
    const bool wraps = is_integer(cast.from) && is_integer(cast.to) && !cast.saturate;
    return wraps ? sum_each(cast, 0, size_) : sum_runs(cast, 0, size_);
  }

 private:
  uint64_t term(uint32_t begin, uint32_t end, Bits result) const {
    return (weight_before_[end] - weight_before_[begin]) * (result ^ (result >> 32));
  }

  uint64_t sum_runs(const Cast& cast, uint32_t begin, uint32_t end) const {
    const Bits result = oracle::cast(cast, first_ + begin, 0);
    auto agrees = [&](uint32_t i, uint32_t noise) {
      return oracle::cast(cast, first_ + i, noise) == result;
    };
    const bool noisy = cast.rounding == Rounding::Stochastic;
    const bool settled = !noisy || agrees(begin, UINT32_MAX);
    if (settled && agrees(end - 1, 0) && (!noisy || agrees(end - 1, UINT32_MAX))) {
      return term(begin, end, result);
    }
    if (!settled || end - begin <= kShortestRun) return sum_each(cast, begin, end);
    const uint32_t middle = (begin + end) / 2;
    return sum_runs(cast, begin, middle) + sum_runs(cast, middle, end);
  }

  uint64_t sum_each(const Cast& cast, uint32_t begin, uint32_t end) const {
    switch (cast.from) {
      case DType::Float32: return sum_each<DType::Float32>(cast, begin, end);
      case DType::Int32: return sum_each<DType::Int32>(cast, begin, end);
      default: return sum_each<DType::UInt32>(cast, begin, end);
    }
  }

  // A constant source type lets the compiler drop most of the decoding.
  template <DType Source>
  [[gnu::flatten]] uint64_t sum_each(Cast cast, uint32_t begin, uint32_t end) const {
    constexpr Format from = describe(Source);
    const Format to = format_of(cast.to);
    uint64_t sum = 0;
    for (uint32_t i = begin; i < end; ++i) {
      sum += term(i, i + 1, convert(from, to, cast.rounding, cast.saturate, first_ + i, noise_[i]));
    }
    return sum;
  }

  uint32_t first_ = 0;
  uint32_t size_ = 0;
  std::array<uint32_t, kBlockSize> noise_{};
  std::array<uint64_t, kBlockSize + 1> weight_before_{};
};

}  // namespace

std::vector<uint64_t> compute_digests(std::span<const Cast> casts, const DigestOptions& options) {
  for (const Cast& cast : casts) {
    check(cast);
    if (size_of(cast.from) != 4) {
      throw std::invalid_argument("compute_digests: " + name(cast) + " needs a 32-bit source");
    }
  }
  constexpr uint64_t inputs = uint64_t{1} << 32;
  if (options.first > inputs || options.count > inputs - options.first) {
    throw std::invalid_argument("compute_digests: first + count must be at most 2^32");
  }

  ThreadPool pool(options.threads);
  std::vector<Block> blocks(pool.size());
  std::vector sums(pool.size(), std::vector<uint64_t>(casts.size()));
  const uint64_t last = options.first + options.count;
  for (uint64_t first = options.first; first < last;) {
    const uint64_t base = first - first % kBlockSize;
    const uint64_t stop = std::min(last, base + kBlocksPerStep * kBlockSize);
    const uint64_t block_count = (stop - base + kBlockSize - 1) / kBlockSize;
    pool.split(block_count, [&](size_t part, uint64_t begin, uint64_t end) {
      for (uint64_t at = base + begin * kBlockSize; at < base + end * kBlockSize;
           at += kBlockSize) {
        blocks[part].reset(std::max(at, first), std::min(at + kBlockSize, stop));
        for (size_t i = 0; i < casts.size(); ++i) sums[part][i] += blocks[part].digest(casts[i]);
      }
    });
    first = stop;
    if (options.progress) options.progress(first - options.first, options.count);
  }

  std::vector<uint64_t> digests(casts.size());
  for (const std::vector<uint64_t>& part : sums) {
    for (size_t i = 0; i < casts.size(); ++i) digests[i] += part[i];
  }
  return digests;
}

}  // namespace lanewise::verify
