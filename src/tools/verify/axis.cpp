#include "tools/verify/axis.h"

#include <algorithm>
#include <stdexcept>

namespace lanewise::verify {
namespace {

constexpr int kSmallIntegers = 2048;

// No other type can tell apart the float64 values beyond these exponents, so they need no ties.
constexpr int kLowestTieExponent = -152;
constexpr int kHighestTieExponent = 128;

/// Adds `base` with each tie in its low `width` bits, and the tie's neighbours. The bits above the
/// tie are even and odd, at the bottom of the binade and at its top.
void add_ties(std::vector<Bits>& list, Bits base, int width) {
  const Bits field = (Bits{1} << width) - 1;
  for (int bit = 0; bit < width; ++bit) {
    const Bits half = Bits{1} << bit;
    for (Bits kept : {Bits{0}, 2 * half, -4 * half, -2 * half}) {
      const Bits tie = base | (kept & field) | half;
      list.insert(list.end(), {tie - 1, tie, tie + 1});
    }
  }
}

Bits negate(const Format& format, Bits bits) {
  return (is_float(format.type) ? bits ^ format.sign : -bits) & format.mask;
}

}  // namespace

Axis::Axis(const Range& range)
    : format_(format_of(range.type)),
      bounded_(range.low != -kInfinity || range.high != kInfinity),
      last_rank_(format_.mask) {
  if (!bounded_) return;
  auto rounded = [&](Real bound, Rounding inward) {
    const Limits& limits = limits_of(type());
    const bool has_infinity = format_.specials == Specials::Ieee;
    if (!has_infinity) bound = std::clamp(bound, limits.lowest, limits.largest);
    return element_of(bound, type(), inward);
  };
  // A bound of zero takes in both zeros.
  const Element low = rounded(range.low == 0 ? -Real{0} : range.low, Rounding::Up);
  const Element high = rounded(range.high == 0 ? Real{0} : range.high, Rounding::Down);
  if (!(range.low <= value_of(low) && value_of(low) <= range.high)) {
    throw std::invalid_argument("verify: no " + std::string(lanewise::name(type())) +
                                " lies between " + std::to_string(range.low) + " and " +
                                std::to_string(range.high));
  }
  first_rank_ = rank_of(low.bits);
  last_rank_ = rank_of(high.bits);
}

uint64_t Axis::rank_of(Bits bits) const {
  if (!is_float(type()) || format_.is_exponent())
    return is_signed(type()) ? bits ^ format_.sign : bits;
  if (bits < format_.sign) return bits + format_.sign;
  const bool no_minus_zero = format_.specials == Specials::NanForMinusZero;
  return (format_.mask - bits + no_minus_zero) & ~format_.sign;
}

Bits Axis::with_rank(uint64_t rank) const {
  if (!is_float(type()) || format_.is_exponent())
    return is_signed(type()) ? rank ^ format_.sign : rank;
  if (rank >= format_.sign) return rank - format_.sign;
  const bool no_minus_zero = format_.specials == Specials::NanForMinusZero;
  return format_.mask - rank + no_minus_zero;
}

Bits Axis::at(uint64_t index) const { return bounded_ ? with_rank(first_rank_ + index) : index; }

bool Axis::contains(Bits bits) const {
  return first_rank_ <= rank_of(bits) && rank_of(bits) <= last_rank_;
}

std::vector<Bits> Axis::distinct_members(const std::vector<Bits>& candidates) const {
  std::vector<Bits> members{at(0), at(last_index())};
  for (Bits bits : candidates) {
    for (Bits either : {bits & format_.mask, negate(format_, bits)}) {
      if (contains(either)) members.push_back(either);
    }
  }
  std::sort(members.begin(), members.end());
  members.erase(std::unique(members.begin(), members.end()), members.end());
  return members;
}

std::vector<Bits> Axis::specials() const {
  const Bits normal = Bits{1} << format_.mantissa_bits;
  const Bits largest = format_.largest;
  return distinct_members({0, 1, normal - 1, normal, element_of(1, type()).bits, largest - 1,
                           largest, largest + 1, largest + 2, largest + 1 + normal / 2,
                           format_.sign - 1, format_.sign});
}

std::vector<Bits> Axis::edges() const {
  std::vector<Bits> list = specials();
  auto add_binade = [&](Bits start, int width) {
    list.insert(list.end(), {start - 1, start, start + 1});
    add_ties(list, start, width);
  };
  if (is_float(type())) {
    for (Bits field = 0; field <= format_.largest >> format_.mantissa_bits; ++field) {
      const int exponent = static_cast<int>(field) - 1 + format_.min_exponent;
      const bool has_ties = kLowestTieExponent <= exponent && exponent <= kHighestTieExponent;
      add_binade(field << format_.mantissa_bits, has_ties ? format_.mantissa_bits : 0);
    }
  } else {
    for (int top = 0; top < 8 * size_of(type()); ++top) add_binade(Bits{1} << top, top);
  }
  for (int halves = 0; halves <= 2 * kSmallIntegers; ++halves) {
    list.push_back(element_of(halves / Real{2}, type()).bits);
  }
  return distinct_members(list);
}

Bits Axis::draw(uint64_t choice, uint64_t random) const {
  if (choice % 4 != 0) {
    // Uniform bits are nearly all huge or tiny, so most draws pick a size first.
    const int size = static_cast<int>(choice / 4 % 64);
    const auto signed_random = static_cast<int64_t>(random);
    Bits bits = (is_signed(type()) ? Bits(signed_random >> size) : random >> size) & format_.mask;
    if (is_float(type())) {
      const Real scale = Bits{1} << size;
      const Real value = choice % 4 == 1   ? signed_random / scale
                         : choice % 4 == 2 ? signed_random * 0x1p-63L / scale
                                           : signed_random * 0x1p-59L;
      bits = element_of(value, type()).bits;
    }
    if (contains(bits)) return bits;
  }
  return at(last_index() == UINT64_MAX ? random : random % (last_index() + 1));
}

}  // namespace lanewise::verify
