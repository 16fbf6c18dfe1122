#include "plan/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/shape.h"

namespace lanewise {
namespace {

/// Decides whether a sum of terms `step * x`, each x from 0 to its own limit, can equal a target.
/// It tries the values of the largest step's x, and so on down. With the strides of real tensors,
/// the smaller terms can make up the rest for only one or two of those values.
class Equation {
 public:
  /// Adds `step * x` for x from `low` to `high`, moving its least value into the target.
  void add(int64_t step, int64_t low, int64_t high) {
    if (step == 0 || low == high) {
      moved_ -= step * low;
      return;
    }
    moved_ -= std::min(step * low, step * high);
    const auto end = terms_.begin() + count_;
    const auto same = std::find_if(terms_.begin(), end,
                                   [&](const Term& term) { return term.step == std::abs(step); });
    if (same == end) terms_[count_++] = {std::abs(step), 0};
    same->limit += high - low;
  }

  Overlap equals(int64_t target) {
    std::sort(terms_.begin(), terms_.begin() + count_,
              [](const Term& a, const Term& b) { return a.step > b.step; });
    terms_[count_] = {};
    for (int k = count_ - 1; k >= 0; --k) {
      terms_[k].largest_sum = terms_[k + 1].largest_sum + terms_[k].step * terms_[k].limit;
      terms_[k].divisor = std::gcd(terms_[k + 1].divisor, terms_[k].step);
    }
    return search(0, target + moved_);
  }

 private:
  struct Term {
    int64_t step;
    int64_t limit;
    /// The most that this term and all smaller ones can add up to.
    int64_t largest_sum = 0;
    /// Every sum of them is a multiple of this.
    int64_t divisor = 0;
  };

  /// Whether the terms from `k` on can add up to `target`.
  Overlap search(int k, int64_t target) {
    if (--budget_ < 0) return Overlap::Undecided;
    if (target == 0) return Overlap::Yes;
    const Term& term = terms_[k];
    if (target < 0 || target > term.largest_sum || target % term.divisor != 0) return Overlap::No;
    const int64_t rest = terms_[k + 1].largest_sum;
    const int64_t least = target > rest ? (target - rest + term.step - 1) / term.step : 0;
    for (int64_t x = std::min(term.limit, target / term.step); x >= least; --x) {
      const Overlap found = search(k + 1, target - x * term.step);
      if (found != Overlap::No) return found;
    }
    return Overlap::No;
  }

  std::array<Term, 2 * kMaxRank + 2> terms_;
  int count_ = 0;
  /// What `add` has moved to the target's side.
  int64_t moved_ = 0;
  /// The steps that the search may still take.
  int budget_ = 1 << 20;
};

/// Each stride passes the whole span of the smaller ones, as in any slice of a dense tensor.
bool is_nested(const View& view) {
  for (int d = 0; d < view.rank; ++d) {
    int64_t inner = 0;
    for (int other = 0; other < view.rank; ++other) {
      const int64_t stride = std::abs(view.strides[other]);
      if (other != d && stride <= std::abs(view.strides[d]))
        inner += stride * (view.shape[other] - 1);
    }
    if (view.shape[d] > 1 && std::abs(view.strides[d]) <= inner) return false;
  }
  return true;
}

}  // namespace

Overlap self_overlap(const View& view) {
  if (count_of(shape_of(view)) == 0 || is_nested(view)) return Overlap::No;
  // Two indices differ first in some dimension, and there the second may be taken as the larger.
  for (int first = 0; first < view.rank; ++first) {
    if (view.shape[first] == 1) continue;
    Equation difference;
    for (int d = first; d < view.rank; ++d) {
      difference.add(view.strides[d], d == first ? 1 : 1 - view.shape[d], view.shape[d] - 1);
    }
    const Overlap found = difference.equals(0);
    if (found != Overlap::No) return found;
  }
  return Overlap::No;
}

// A byte of `a` lies at its address, plus each stride times an index, plus an offset within the
// element. Setting that equal to the same sum for `b` gives the equation.
Overlap overlap(const View& a, uint64_t a_address, const View& b, uint64_t b_address) {
  Equation difference;
  for (const auto& [view, sign] : {std::pair(&a, 1), std::pair(&b, -1)}) {
    const int64_t bytes = size_of(view->dtype);
    difference.add(sign, 0, bytes - 1);
    for (int d = 0; d < view->rank; ++d) {
      if (view->shape[d] > 1)
        difference.add(sign * bytes * view->strides[d], 0, view->shape[d] - 1);
    }
  }
  return difference.equals(static_cast<int64_t>(b_address - a_address));
}

}  // namespace lanewise
