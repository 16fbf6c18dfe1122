// Where a call keeps what one launch leaves for the next.
#pragma once

#include <cstdint>
#include <utility>

#include "plan/batch.h"
#include "plan/layout.h"

namespace lanewise {

/// An item's part of a buffer. It is a dense array of `terms` rows, with a column for each value
/// of the reduction, so that the parts of a list's items follow each other as one such array.
struct Part {
  uint64_t offset = 0;
  int64_t terms = 0;
};

/// The rows that a sum down columns adds in order, before a tree takes over.
int64_t band_for(const Dimensions& shape);

/// Each buffer has a region, which grows as items claim their parts of it.
class Scratch {
 public:
  void clear() { *this = {}; }

  /// Sets `batch.regions`. The buffers of a total are the same for every batch.
  void add_regions(Batch& batch);
  /// The part of each buffer for the call's next item.
  void claim(const Batch& batch, const Dimensions& item, Recycled<Part>& parts);
  /// For a stage that runs once: each buffer, whole.
  void whole(const Batch& batch, Recycled<Part>& parts) const;

  /// After the last claim: lays the regions out, one behind the other.
  void place();
  uint64_t start(int region) const { return regions_[region].start; }
  uint64_t bytes() const { return bytes_; }

 private:
  struct Region {
    uint64_t start = 0;
    uint64_t bytes = 0;
    int64_t terms = 0;
    /// For a total: its number, and whether the buffer has its values rather than its terms.
    std::pair<int, bool> total{-1, false};
  };

  Recycled<Region> regions_;
  uint64_t bytes_ = 0;
};

}  // namespace lanewise
