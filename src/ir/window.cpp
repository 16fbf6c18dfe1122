#include "ir/window.h"

#include <algorithm>
#include <numeric>

#include "core/shape.h"

namespace lanewise {
namespace {

/// Equal sets of places give equal windows.
Window canonical(Window window) {
  if (window.count <= 1) window.step = 1;
  if (window.count == 0) window.start = 0;
  return window;
}

}  // namespace

Window Window::narrowed(const Window& inner) const {
  return canonical({whole, start + step * inner.start, step * inner.step, inner.count});
}

Window Window::overlap(const Window& other) const {
  const Window none{count, 0, 1, 0};
  const int64_t last = other.start + other.step * (other.count - 1);
  if (count == 0 || other.count == 0 || start > last) return none;
  const auto is_shared = [&](int64_t i) {
    const int64_t from_first = start + step * i - other.start;
    return from_first >= 0 && (other.step == 0 || from_first % other.step == 0);
  };
  if (step == 0) return is_shared(0) ? all(count) : none;

  // The shared places recur with a period, so the first lies within one period of the earliest.
  const int64_t period = std::max<int64_t>(other.step / std::gcd(step, other.step), 1);
  const int64_t earliest = pieces(std::max<int64_t>(other.start - start, 0), step);
  const int64_t end = std::min(count, (last - start) / step + 1);
  for (int64_t i = earliest; i < std::min(end, earliest + period); ++i) {
    if (is_shared(i)) return canonical({count, i, period, pieces(end - i, period)});
  }
  return none;
}

Window Window::within(const Window& outer) const {
  return canonical({outer.count, (start - outer.start) / outer.step, step / outer.step, count});
}

std::vector<Window> Window::others() const {
  std::vector<Window> rest;
  const auto add = [&](int64_t first, int64_t end) {
    if (first < end) rest.push_back(canonical({whole, first, step, pieces(end - first, step)}));
  };
  for (int64_t first = 0; first < step; ++first) add(first, first == start % step ? start : whole);
  add(start + step * count, whole);
  return rest;
}

}  // namespace lanewise
