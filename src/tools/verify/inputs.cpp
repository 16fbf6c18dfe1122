#include "tools/verify/inputs.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace lanewise::verify {
namespace {

// Keeps the products in `thinned` within 64 bits.
constexpr uint64_t kLargestBulk = uint64_t{1} << 32;

uint64_t splitmix(uint64_t z) {
  z += 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

void require_valid(std::span<const Range> ranges, const Options& options) {
  if (ranges.size() != 1 && ranges.size() != 2) {
    throw std::invalid_argument("verify: the sweep has " + std::to_string(ranges.size()) +
                                " operands, but needs one or two");
  }
  if (!(options.fraction > 0 && options.fraction <= 1)) {
    throw std::invalid_argument("verify: fraction is " + std::to_string(options.fraction) +
                                ", but must be above 0 and at most 1");
  }
  if (options.samples > kLargestBulk) {
    throw std::invalid_argument("verify: samples is " + std::to_string(options.samples) +
                                ", but must be at most 2^32");
  }
}

}  // namespace

Inputs::Inputs(std::span<const Range> ranges, const Options& options)
    : axes_(ranges.begin(), ranges.end()), seed_(splitmix(options.seed)) {
  require_valid(ranges, options);
  Real total = 1;
  for (const Axis& axis : axes_) total *= Real(axis.last_index()) + 1;
  const bool enumerable = total <= (axes_.size() == 1 ? kLargestBulk : options.samples);

  bulk_ = enumerable ? static_cast<uint64_t>(total) : options.samples;
  kept_ = static_cast<uint64_t>(std::ceil(bulk_ * options.fraction));
  coverage_ = enumerable ? Coverage::Thinned : Coverage::Sampled;
  if (!enumerable || kept_ < bulk_) add_edges();
  if (enumerable && size() >= bulk_) {
    edges_.clear();
    kept_ = bulk_;
    coverage_ = Coverage::Exhaustive;
  }
}

void Inputs::add_edges() {
  const std::vector<Bits> xs = axes_[0].edges();
  if (axes_.size() == 1) {
    for (Bits x : xs) edges_.push_back({x});
    return;
  }
  // All pairs of edges would be too many. Each meets a special value, another edge, and its like,
  // since equal operands are where comparisons and cancellation go wrong.
  const std::vector<Bits> ys = axes_[1].edges();
  const std::vector<Bits> special_xs = axes_[0].specials(), special_ys = axes_[1].specials();
  auto any_of = [&](const std::vector<Bits>& list) {
    return list[splitmix(seed_ ^ edges_.size()) % list.size()];
  };
  for (Bits x : special_xs) {
    for (Bits y : special_ys) edges_.push_back({x, y});
  }
  for (Bits y : ys) edges_.push_back({any_of(special_xs), y});
  for (Bits x : xs) {
    edges_.push_back({x, any_of(special_ys)});
    edges_.push_back({x, any_of(ys)});
    if (std::binary_search(ys.begin(), ys.end(), x)) edges_.push_back({x, x});
  }
}

bool Inputs::counts_up() const {
  return coverage_ == Coverage::Exhaustive && axes_.size() == 1 && !axes_[0].is_bounded();
}

Operands Inputs::operator[](uint64_t index) const {
  if (index < edges_.size()) return edges_[index];
  index -= edges_.size();
  const bool paired = axes_.size() == 2;
  if (coverage_ == Coverage::Sampled) {
    return {axes_[0].draw(random(index, 0), random(index, 1)),
            paired ? axes_[1].draw(random(index, 2), random(index, 3)) : 0};
  }
  if (coverage_ == Coverage::Thinned) index = thinned(index);
  if (!paired) return {axes_[0].at(index)};
  const uint64_t columns = axes_[1].last_index() + 1;
  return {axes_[0].at(index / columns), axes_[1].at(index % columns)};
}

/// One at random from each of `kept_` equal parts. A fixed stride would freeze the low bits.
uint64_t Inputs::thinned(uint64_t index) const {
  const uint64_t begin = index * bulk_ / kept_;
  const uint64_t end = (index + 1) * bulk_ / kept_;
  return begin + random(index, 0) % (end - begin);
}

uint64_t Inputs::random(uint64_t index, int stream) const {
  return splitmix(seed_ + (4 * index + stream) * 0x9E3779B97F4A7C15);
}

}  // namespace lanewise::verify
