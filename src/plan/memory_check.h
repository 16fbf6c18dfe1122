// Refuses a call in which what is written could meet anything else.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/arguments.h"
#include "plan/overlap.h"

namespace lanewise {

class MemoryCheck {
 public:
  /// How a call uses a slot.
  struct Use {
    bool written = false;
    /// Written after everything else has been read.
    bool written_last = false;
    bool by_element = false;
  };

  /// Checks what does not depend on addresses. `uses` is by slot.
  void plan(const Arguments& arguments, std::vector<Use> uses);

  /// Checks the tensors that have moved since the last time.
  void check(const Arguments& arguments);

 private:
  /// A tensor's bytes, counted from its address. Empty for anything that is not memory.
  struct Span {
    int64_t first;
    int64_t end;
    int alignment;
  };

  struct Region {
    uint64_t begin;
    uint64_t end;
    int slot;
    size_t index;
  };

  template <class Visitor>
  void for_each_region(const Arguments& arguments, int slot, Visitor visit) const;
  void check_writes(const Arguments& arguments);
  void check_reads(const Arguments& arguments, int slot) const;
  std::span<const Region> within_comb(const Arguments& arguments, size_t first,
                                      const Region& read) const;
  static Stripes stripes(const Arguments& arguments, const Region& region);
  void check_pair(const Arguments& arguments, const Region& written, const Region& other) const;
  bool is_in_place(const Arguments& arguments, const Region& written, const Region& read) const;

  std::vector<Use> uses_;
  std::vector<std::vector<Span>> spans_;
  std::vector<uint64_t> versions_;
  // Sorted by their beginnings, with the furthest end so far.
  std::vector<Region> written_;
  std::vector<uint64_t> reach_;
  // A comb is a run of written regions that interleave and cannot meet, as a matrix's columns do.
  // Trying each pair of them would take quadratic time. For each region, where its comb ends.
  std::vector<size_t> comb_ends_;
};

}  // namespace lanewise
