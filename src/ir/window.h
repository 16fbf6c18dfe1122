// The places along the last axis that one part of a split or a concat has.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace lanewise {

/// The width of a value that fits rows of any length, as a number or a row's sum does. In a kernel
/// without parts every width is this, and stands for the item's.
inline constexpr int64_t kAnyWidth = -1;

/// The width of a value that is made from two others. One element broadcasts.
constexpr int64_t common_width(int64_t a, int64_t b) {
  return a == kAnyWidth || (a == 1 && b != kAnyWidth) ? b : a;
}

/// Of a row of `whole` elements, `count` that lie `step` apart. The second half of 8 is
/// {8, 4, 1, 4}, and the odd ones are {8, 1, 2, 4}.
struct Window {
  int64_t whole = kAnyWidth;
  int64_t start = 0;
  /// Zero where one element is broadcast.
  int64_t step = 1;
  int64_t count = kAnyWidth;

  static constexpr Window all(int64_t width) { return {width, 0, 1, width}; }
  constexpr bool is_all() const { return *this == all(whole); }

  /// A window of this one's elements, as a window of the row.
  Window narrowed(const Window& inner) const;
  /// Which of this one's elements `other` has too, as a window of them.
  Window overlap(const Window& other) const;
  /// This, as a window of the elements of `outer`, which has them all.
  Window within(const Window& outer) const;
  /// The rest of the row.
  std::vector<Window> others() const;

  auto operator<=>(const Window&) const = default;
};

}  // namespace lanewise
