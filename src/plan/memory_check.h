// Refuses a call in which what is written could meet anything else.
//
// The written tensors are kept sorted by address, so a tensor that is read is cleared by one search
// among them, and only when something has moved. Where ranges of addresses do overlap,
// interleaving.h picks the pairs that could meet, and overlap.h decides each.
#pragma once

#include <cstdint>

#include "plan/arguments.h"

namespace lanewise {

class MemoryCheck {
 public:
  /// How a call uses a slot.
  struct Use {
    bool written = false;
    /// Written after everything else has been read.
    bool written_last = false;
    bool by_element = false;
    /// A later launch still reads tensors, so it cannot take the place of one.
    bool is_written_early = false;
    /// Only its shape matters, so it need have no memory.
    bool is_unused = false;
  };

  /// Checks what does not depend on addresses. `uses` is by slot.
  void plan(const Arguments& arguments, Recycled<Use> uses);

  /// Checks the tensors that have moved since the last time.
  void check(const Arguments& arguments);
  /// The next check takes them all to have moved.
  void forget_addresses() { versions_.assign(uses_.size(), 0); }

 private:
  /// A tensor's bytes, counted from its address. Empty for anything that is not memory.
  struct Span {
    int64_t first;
    int64_t end;
    int alignment;
  };

  /// The addresses from a tensor's lowest byte to past its highest, and which tensor that is.
  struct Region {
    uint64_t begin;
    uint64_t end;
    int slot;
    size_t index;
  };

  template <class Visitor>
  void for_each_region(const Arguments& arguments, int slot, Visitor visit) const;
  /// Fills `written_` and `furthest_ends_`, and tells whether any two of those regions overlap.
  bool sort_written(const Arguments& arguments);
  void check_reads(const Arguments& arguments, int slot);
  /// Checks the written regions against each other and against `postponed_`.
  void check_interleaved(const Arguments& arguments) const;
  void check_pair(const Arguments& arguments, const Region& written, const Region& other) const;
  /// Whether the two may share memory, as an input and its own `out` do.
  bool is_in_place(const Arguments& arguments, const Region& written, const Region& read) const;

  // These three are by slot.
  Recycled<Use> uses_;
  Recycled<Recycled<Span>> spans_;
  /// Of its addresses when they were last checked.
  Recycled<uint64_t> versions_;

  /// Sorted by where they begin.
  Recycled<Region> written_;
  /// For each of those, the furthest end of it and all before it.
  Recycled<uint64_t> furthest_ends_;
  /// Regions that are read, and overlap too many written ones to be tried against each.
  Recycled<Region> postponed_;
};

}  // namespace lanewise
