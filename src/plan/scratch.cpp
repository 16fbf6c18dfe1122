#include "plan/scratch.h"

#include <algorithm>

#include "core/shape.h"

namespace lanewise {
namespace {

using Holds = Buffer::Holds;

int64_t count(const Dimensions& shape) { return count_of(shape.span()).value_or(0); }

/// The terms that one item adds to each of a reduction's values.
int64_t terms_in(const Buffer& buffer, const Dimensions& shape) {
  if (buffer.holds == Holds::Chunks) return pieces(count(shape), kSumChunk);
  if (buffer.holds == Holds::Values || buffer.from.is_scalar()) return 1;
  int64_t terms = 1;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const bool is_summed =
        buffer.to.is_scalar() || buffer.to.extents.along(axis) == Extents::kWhole;
    if (is_summed) terms *= buffer.from.extents.count_along(axis, shape.axis(axis));
  }
  return buffer.holds == Holds::Bands ? pieces(terms, band_for(shape)) : terms;
}

}  // namespace

// Longer bands leave less to fold, and shorter ones keep more workgroups busy.
int64_t band_for(const Dimensions& shape) {
  const int64_t elements = count(shape);
  return elements < int64_t{1} << 25 ? 32 : elements < int64_t{1} << 27 ? 64 : 128;
}

void Scratch::add_regions(Batch& batch) {
  for (const Buffer& buffer : batch.schedule->buffers) {
    const std::pair total(buffer.total, buffer.holds == Holds::Values);
    const auto shared =
        buffer.total >= 0 ? std::ranges::find(regions_, total, &Region::total) : regions_.end();
    const auto region = static_cast<int>(shared - regions_.begin());
    if (shared == regions_.end()) regions_.push_back({.total = total});
    batch.regions.push_back(region);
    if (buffer.holds == Holds::Values && buffer.to == Scope::call())
      regions_[region].bytes = size_of(buffer.type);
  }
}

void Scratch::claim(const Batch& batch, const Dimensions& item, Recycled<Part>& parts) {
  parts.clear();
  for (size_t k = 0; const Buffer& buffer : batch.schedule->buffers) {
    const Dimensions shape = with_width(item, buffer.width);
    Region& region = regions_[batch.regions[k++]];
    const int64_t terms =
        buffer.holds == Holds::Carried ? batch.schedule->carried_words : terms_in(buffer, shape);
    const int64_t values = buffer.to.is_scalar() ? 1 : count(grid_of(shape, buffer.to.extents));
    // A total has one value, which every item reads.
    if (buffer.holds == Holds::Values && buffer.total >= 0) region.bytes = 0;
    parts.push_back({region.bytes, terms});
    region.bytes += terms * values * size_of(buffer.type);
    region.terms += terms;
  }
}

void Scratch::whole(const Batch& batch, Recycled<Part>& parts) const {
  parts.clear();
  for (const int region : batch.regions) parts.push_back({0, regions_[region].terms});
}

void Scratch::place() {
  constexpr uint64_t kAlignment = 16;
  for (Region& region : regions_) {
    region.start = bytes_;
    bytes_ += pieces(region.bytes, kAlignment) * kAlignment;
  }
}

}  // namespace lanewise
