#include "plan/interleaving.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

namespace lanewise {
namespace {

/// Places in the list of tensors.
using Part = std::vector<size_t>;

/// A period that no tensor reaches, so that addresses stay as they are.
constexpr uint64_t kNoPeriod = std::numeric_limits<uint64_t>::max();

/// In bytes. Zero along an axis of one element.
uint64_t step_along(const View& view, int axis) {
  return view.shape[axis] > 1 ? std::abs(view.strides[axis]) * size_of(view.dtype) : 0;
}

/// Where a tensor's bytes lie within a period. It may run past the end, into the next period.
struct Window {
  uint64_t begin;
  uint64_t end;
  size_t tensor;
};

/// Axes that advance by whole periods add nothing to a window.
uint64_t window_width(const View& view, uint64_t period) {
  uint64_t width = size_of(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    const uint64_t step = step_along(view, axis);
    if (step % period != 0) width += step * (view.shape[axis] - 1);
  }
  return width;
}

/// The sets of tensors whose windows are joined by overlaps.
std::vector<Part> split_by(std::span<const PlacedTensor> tensors, const Part& part,
                           uint64_t period) {
  std::vector<Window> windows;
  uint64_t furthest = 0;
  for (const size_t place : part) {
    const uint64_t begin = tensors[place].begin % period;
    windows.push_back({begin, begin + window_width(tensors[place].view, period), place});
    furthest = std::max(furthest, windows.back().end);
  }
  std::ranges::sort(windows, {}, &Window::begin);

  // The first windows may be reached by one that runs past the period. They then count as last.
  auto first = windows.begin();
  for (; furthest > period && first->begin < furthest - period; ++first) {
    if (first + 1 == windows.end()) return {part};
    first->begin += period;
    first->end += period;
    furthest = std::max(furthest, first->end);
  }
  std::rotate(windows.begin(), first, windows.end());

  std::vector<Part> parts;
  uint64_t end = 0;
  for (const Window& window : windows) {
    if (window.begin >= end) parts.emplace_back();
    parts.back().push_back(window.tensor);
    end = std::max(end, window.end);
  }
  return parts;
}

/// By the longest period that separates any of them. Nothing if none does.
std::vector<Part> split(std::span<const PlacedTensor> tensors, const Part& part) {
  std::set<uint64_t, std::greater<>> periods{kNoPeriod};
  for (const size_t place : part) {
    const View& view = tensors[place].view;
    for (int axis = 0; axis < view.rank; ++axis) periods.insert(step_along(view, axis));
  }
  periods.erase(0);
  for (const uint64_t period : periods) {
    std::vector<Part> parts = split_by(tensors, part, period);
    if (parts.size() > 1) return parts;
  }
  return {};
}

}  // namespace

void for_each_close_pair(std::span<const PlacedTensor> tensors,
                         const std::function<void(size_t written, size_t other)>& visit) {
  const auto is_written = [&](size_t place) { return tensors[place].is_written; };
  std::vector<Part> pending{Part(tensors.size())};
  std::iota(pending[0].begin(), pending[0].end(), 0);
  while (!pending.empty()) {
    Part part = std::move(pending.back());
    pending.pop_back();
    // With one written tensor there are no more pairs than tensors.
    if (std::ranges::count_if(part, is_written) > 1) {
      std::vector<Part> parts = split(tensors, part);
      std::move(parts.rbegin(), parts.rend(), std::back_inserter(pending));
      if (!parts.empty()) continue;
    }
    std::ranges::sort(part);
    for (const size_t written : part) {
      if (!is_written(written)) continue;
      for (const size_t other : part) {
        if (other > written || !is_written(other)) visit(written, other);
      }
    }
  }
}

}  // namespace lanewise
