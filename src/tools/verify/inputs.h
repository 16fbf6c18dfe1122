// The inputs of a sweep, as a function of their index: chosen edges first, then the bulk, which is
// either every value or random ones, and may be thinned.
#pragma once

#include "tools/verify/axis.h"

namespace lanewise::verify {

struct Operands {
  Bits x = 0;
  Bits y = 0;
};

class Inputs {
 public:
  Inputs(std::span<const Range> ranges, const Options& options);

  Coverage coverage() const { return coverage_; }
  /// Whether each input's bits are its index.
  bool counts_up() const;
  uint64_t size() const { return edges_.size() + kept_; }
  Operands operator[](uint64_t index) const;

 private:
  void add_edges();
  uint64_t thinned(uint64_t index) const;
  uint64_t random(uint64_t index, int stream) const;

  std::vector<Axis> axes_;
  uint64_t seed_;
  Coverage coverage_;
  std::vector<Operands> edges_;
  uint64_t bulk_;
  uint64_t kept_;
};

}  // namespace lanewise::verify
