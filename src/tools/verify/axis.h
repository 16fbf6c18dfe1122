// The values of one operand.
#pragma once

#include "tools/verify/format.h"

namespace lanewise::verify {

class Axis {
 public:
  explicit Axis(const Range& range);

  DType type() const { return format_.type; }
  bool is_bounded() const { return bounded_; }

  /// Values are numbered from 0 to here. Without bounds, a value's number is its bits.
  uint64_t last_index() const { return last_rank_ - first_rank_; }
  Bits at(uint64_t index) const;

  /// Zeros, infinities, NaNs and the limits of the type and of the range.
  std::vector<Bits> specials() const;

  /// The specials, every exponent, ties at every bit and their neighbours, and small integers.
  std::vector<Bits> edges() const;

  /// Turns two random words into a value: any at all, or one of moderate size.
  Bits draw(uint64_t choice, uint64_t random) const;

 private:
  /// Ranks put bit patterns in the order of their values, with NaNs at the ends.
  uint64_t rank_of(Bits bits) const;
  Bits with_rank(uint64_t rank) const;

  bool contains(Bits bits) const;
  std::vector<Bits> distinct_members(const std::vector<Bits>& candidates) const;

  Format format_;
  bool bounded_;
  uint64_t first_rank_ = 0;
  uint64_t last_rank_;
};

}  // namespace lanewise::verify
