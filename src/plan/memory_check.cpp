#include "plan/memory_check.h"

#include <algorithm>
#include <limits>

#include "core/nibbles.h"
#include "core/shape.h"
#include "plan/by_size.h"
#include "plan/interleaving.h"
#include "plan/layout.h"
#include "plan/overlap.h"

namespace lanewise {
namespace {

/// Up to this many written regions, it is quickest to try each.
constexpr size_t kFew = 4;

std::string_view verb(Overlap found) {
  return found == Overlap::Yes ? " overlaps " : " may overlap ";
}

}  // namespace

void MemoryCheck::plan(const Arguments& arguments, Recycled<Use> uses) {
  uses_ = std::move(uses);
  forget_addresses();
  spans_.resize(arguments.given());
  written_.clear();
  furthest_ends_.clear();
  for (int slot = 0; slot < arguments.given(); ++slot) {
    spans_[slot].clear();
    for (size_t i = 0; !arguments.is_new(slot) && i < arguments[slot].size(); ++i) {
      const View view = arguments[slot][i].view;
      const int bytes = size_of(view.dtype);
      const Extent extent = view.present() && !uses_[slot].is_unused
                                ? extent_of(shape_of(view), strides_of(view)).value_or(Extent{})
                                : Extent{};
      // Weights that are mapped from a file can start at any byte.
      const int alignment = view.device.is_host() && uses_[slot].by_element ? 1 : bytes;
      spans_[slot].push_back(
          {byte_offset(extent.first, view.dtype), byte_end(extent.end, view.dtype), alignment});
      if (!view.present() || !uses_[slot].written) continue;
      if (!view.writable)
        arguments.fail<ValueError>(arguments.entry_label(slot, i), " is read-only");
      if (const Overlap found = self_overlap(view); found != Overlap::No) {
        arguments.fail<ValueError>(arguments.entry_label(slot, i), verb(found), "itself: shape ",
                                   shape_of(view), ", strides ", strides_of(view));
      }
    }
  }
}

template <class Visitor>
void MemoryCheck::for_each_region(const Arguments& arguments, int slot, Visitor visit) const {
  const Slot& tensors = arguments[slot];
  for (size_t i = 0; i < spans_[slot].size(); ++i) {
    const Span& span = spans_[slot][i];
    if (span.first == span.end) continue;
    const uint64_t address = tensors.word(i);
    if (address == 0 || (address & (span.alignment - 1)) != 0) {
      arguments.fail<ValueError>(
          arguments.entry_label(slot, i),
          address == 0 ? " has no memory" : " is not aligned to its elements");
    }
    visit(Region{address + span.first, address + span.end, slot, i});
  }
}

bool MemoryCheck::is_in_place(const Arguments& arguments, const Region& written,
                              const Region& read) const {
  if (uses_[read.slot].written || uses_[written.slot].is_written_early) return false;
  if (uses_[written.slot].written_last) return true;
  const Slot& outputs = arguments[written.slot];
  const Slot& inputs = arguments[read.slot];
  const bool same_item = arguments.items() == 1 ||
                         (inputs.spread() == Slot::Spread::Items && written.index == read.index);
  const View out = outputs[written.index].view;
  const View in = inputs[read.index].view;
  bool same = same_item && uses_[written.slot].by_element && uses_[read.slot].by_element &&
              outputs.word(written.index) == inputs.word(read.index) &&
              detail::facts_of(out.dtype).bits == detail::facts_of(in.dtype).bits;
  if (same && arguments.kernel().by_size && lie_alike(out, in)) return true;
  for (int d = 0; same && d < out.rank; ++d) {
    const int64_t stride = stride_along(out, out.rank, d);
    same = stride == stride_along(in, out.rank, d) &&
           (stride == 0 || out.shape[d] == in.shape[d - out.rank + in.rank]);
  }
  return same;
}

void MemoryCheck::check_pair(const Arguments& arguments, const Region& written,
                             const Region& other) const {
  const bool is_apart = written.end <= other.begin || other.end <= written.begin;
  if (is_apart || is_in_place(arguments, written, other)) return;
  const Slot& a = arguments[written.slot];
  const Slot& b = arguments[other.slot];
  const Overlap found = overlap(WholeBytes(a[written.index].view).view(), a.word(written.index),
                                WholeBytes(b[other.index].view).view(), b.word(other.index));
  if (found == Overlap::No) return;
  arguments.fail<ValueError>(arguments.entry_label(written.slot, written.index), verb(found),
                             arguments.entry_label(other.slot, other.index), ", and is written");
}

bool MemoryCheck::sort_written(const Arguments& arguments) {
  written_.clear();
  furthest_ends_.clear();
  for (int slot = 0; slot < arguments.given(); ++slot) {
    if (!uses_[slot].written) continue;
    for_each_region(arguments, slot, [&](const Region& region) { written_.push_back(region); });
  }
  std::ranges::sort(written_, {},
                    [](const Region& r) { return std::tie(r.begin, r.slot, r.index); });
  bool overlaps = false;
  uint64_t furthest = 0;
  for (const Region& region : written_) {
    overlaps |= region.begin < furthest;
    furthest = std::max(furthest, region.end);
    furthest_ends_.push_back(furthest);
  }
  return overlaps;
}

void MemoryCheck::check_reads(const Arguments& arguments, int slot) {
  // Neighbours in a list tend to lie in one gap between the written regions.
  uint64_t gap_begin = 0;
  uint64_t gap_end = 0;
  for_each_region(arguments, slot, [&](const Region& read) {
    if (read.begin >= gap_begin && read.end <= gap_end) return;
    // The written regions before this one all end before `read` begins.
    size_t next = std::ranges::upper_bound(furthest_ends_, read.begin) - furthest_ends_.begin();
    gap_begin = next == 0 ? 0 : furthest_ends_[next - 1];
    gap_end = next == written_.size() ? std::numeric_limits<uint64_t>::max() : written_[next].begin;
    const auto reaches = [&](size_t i) {
      return i < written_.size() && written_[i].begin < read.end;
    };
    if (reaches(next + kFew)) return postponed_.push_back(read);
    for (; reaches(next); ++next) check_pair(arguments, written_[next], read);
  });
}

void MemoryCheck::check_interleaved(const Arguments& arguments) const {
  if (written_.size() <= kFew) {  // so no read was postponed
    for (size_t later = 1; later < written_.size(); ++later) {
      for (size_t i = 0; i < later; ++i) check_pair(arguments, written_[i], written_[later]);
    }
    return;
  }
  Recycled<Region> regions = written_;
  regions.insert(regions.end(), postponed_.begin(), postponed_.end());
  std::vector<PlacedTensor> tensors;
  std::vector<WholeBytes> views;
  tensors.reserve(regions.size());
  views.reserve(regions.size());
  for (const Region& region : regions) {
    views.emplace_back(arguments[region.slot][region.index].view);
    tensors.push_back({views.back().view(), region.begin, uses_[region.slot].written});
  }
  for_each_close_pair(tensors, [&](size_t written, size_t other) {
    check_pair(arguments, regions[written], regions[other]);
  });
}

void MemoryCheck::check(const Arguments& arguments) {
  const auto has_moved = [&](int slot) {
    return !arguments.is_new(slot) && arguments[slot].version() != versions_[slot];
  };
  bool writes_moved = false;
  for (int slot = 0; slot < arguments.given(); ++slot) {
    writes_moved |= uses_[slot].written && has_moved(slot);
  }
  const bool writes_interleave = writes_moved && sort_written(arguments);
  postponed_.clear();
  for (int slot = 0; slot < arguments.given(); ++slot) {
    if (arguments.is_new(slot) || uses_[slot].written) continue;
    if (writes_moved || has_moved(slot)) check_reads(arguments, slot);
  }
  if (writes_interleave || !postponed_.empty()) check_interleaved(arguments);
  for (int slot = 0; slot < arguments.given(); ++slot) {
    if (!arguments.is_new(slot)) versions_[slot] = arguments[slot].version();
  }
}

}  // namespace lanewise
