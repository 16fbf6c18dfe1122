#include "plan/memory_check.h"

#include <algorithm>
#include <limits>

#include "core/shape.h"
#include "plan/layout.h"

namespace lanewise {
namespace {

std::string_view verb(Overlap found) {
  return found == Overlap::Yes ? " overlaps " : " may overlap ";
}

}  // namespace

void MemoryCheck::plan(const Arguments& arguments, std::vector<Use> uses) {
  uses_ = std::move(uses);
  versions_.assign(arguments.given(), 0);
  spans_.resize(arguments.given());
  written_.clear();
  reach_.clear();
  for (int slot = 0; slot < arguments.given(); ++slot) {
    spans_[slot].clear();
    for (size_t i = 0; !arguments.is_new(slot) && i < arguments[slot].size(); ++i) {
      const View view = arguments[slot][i].view;
      const int bytes = size_of(view.dtype);
      const Extent extent = view.present()
                                ? extent_of(shape_of(view), strides_of(view)).value_or(Extent{})
                                : Extent{};
      // Weights that are mapped from a file can start at any byte.
      const int alignment = view.device.is_host() && uses_[slot].by_element ? 1 : bytes;
      spans_[slot].push_back({extent.first * bytes, extent.end * bytes, alignment});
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
  if (uses_[read.slot].written) return false;
  if (uses_[written.slot].written_last) return true;
  const Slot& outputs = arguments[written.slot];
  const Slot& inputs = arguments[read.slot];
  const bool same_row = arguments.rows() == 1 ||
                        (inputs.spread() == Slot::Spread::Rows && written.index == read.index);
  const View out = outputs[written.index].view;
  const View in = inputs[read.index].view;
  bool same = same_row && uses_[written.slot].by_element && uses_[read.slot].by_element &&
              outputs.word(written.index) == inputs.word(read.index) &&
              size_of(out.dtype) == size_of(in.dtype);
  for (int d = 0; same && d < out.rank; ++d) {
    same = stride_along(out, out.rank, d) == stride_along(in, out.rank, d);
  }
  return same;
}

void MemoryCheck::check_pair(const Arguments& arguments, const Region& written,
                             const Region& other) const {
  if (written.end <= other.begin || is_in_place(arguments, written, other)) return;
  const Slot& a = arguments[written.slot];
  const Slot& b = arguments[other.slot];
  const Overlap found = overlap(a[written.index].view, a.word(written.index), b[other.index].view,
                                b.word(other.index));
  if (found == Overlap::No) return;
  arguments.fail<ValueError>(arguments.entry_label(written.slot, written.index), verb(found),
                             arguments.entry_label(other.slot, other.index), ", and is written");
}

Stripes MemoryCheck::stripes(const Arguments& arguments, const Region& region) {
  return stripes_of(arguments[region.slot][region.index].view);
}

void MemoryCheck::check_writes(const Arguments& arguments) {
  written_.clear();
  reach_.clear();
  for (int slot = 0; slot < arguments.given(); ++slot) {
    if (!uses_[slot].written) continue;
    for_each_region(arguments, slot, [&](const Region& region) { written_.push_back(region); });
  }
  std::ranges::sort(written_, {},
                    [](const Region& r) { return std::tie(r.begin, r.slot, r.index); });
  const auto continues = [&](size_t comb, size_t i) {
    const Region& last = written_[i - 1];
    const Region& next = written_[i];
    if (last.end <= next.begin) return false;
    const Stripes before = stripes(arguments, last);
    const auto [period, width] = stripes(arguments, next);
    return period == before.period && last.begin + before.width <= next.begin &&
           next.begin + width <= written_[comb].begin + period;
  };
  comb_ends_.resize(written_.size());
  for (size_t comb = 0, end = 0; comb < written_.size(); comb = end) {
    for (++end; end < written_.size() && continues(comb, end);) ++end;
    for (size_t i = comb; i < end; ++i) {
      for (size_t j = comb; j > 0 && reach_[j - 1] > written_[i].begin; --j) {
        check_pair(arguments, written_[j - 1], written_[i]);
      }
      reach_.push_back(std::max(written_[i].end, i == 0 ? 0 : reach_.back()));
      comb_ends_[i] = end;
    }
  }
}

/// Of a comb's regions from `first` on, those that `read` could meet.
std::span<const MemoryCheck::Region> MemoryCheck::within_comb(const Arguments& arguments,
                                                              size_t first,
                                                              const Region& read) const {
  const std::span all(&written_[first], comb_ends_[first] - first);
  if (all.size() == 1) return all;
  const auto [period, width] = stripes(arguments, read);
  if (period != stripes(arguments, all[0]).period) return all;
  const uint64_t phase = (read.begin % period + period - all[0].begin % period) % period;
  if (phase + width > period) return all;
  const uint64_t begin = all[0].begin + phase;
  return {std::ranges::upper_bound(all, begin, {}, &Region::begin) - 1,
          std::ranges::lower_bound(all, begin + width, {}, &Region::begin)};
}

void MemoryCheck::check_reads(const Arguments& arguments, int slot) const {
  // Neighbours in a list tend to lie in one gap between the written regions.
  uint64_t gap_begin = 0;
  uint64_t gap_end = 0;
  for_each_region(arguments, slot, [&](const Region& read) {
    if (read.begin >= gap_begin && read.end <= gap_end) return;
    size_t next = std::ranges::upper_bound(reach_, read.begin) - reach_.begin();
    gap_begin = next == 0 ? 0 : reach_[next - 1];
    gap_end = next == written_.size() ? std::numeric_limits<uint64_t>::max() : written_[next].begin;
    for (; next < written_.size() && written_[next].begin < read.end; next = comb_ends_[next]) {
      for (const Region& written : within_comb(arguments, next, read)) {
        check_pair(arguments, written, read);
      }
    }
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
  if (writes_moved) check_writes(arguments);
  for (int slot = 0; slot < arguments.given(); ++slot) {
    if (arguments.is_new(slot)) continue;
    if (!uses_[slot].written && (writes_moved || has_moved(slot))) check_reads(arguments, slot);
    versions_[slot] = arguments[slot].version();
  }
}

}  // namespace lanewise
