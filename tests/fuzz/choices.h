// What the fuzzer's parts share.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <numeric>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

/// Reads an input's bytes as decisions.
class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  int below(int count) { return next_ < bytes_.size() ? bytes_[next_++] % count : 0; }
  bool rarely() { return below(16) == 15; }
  template <class T = int64_t>
  T among(std::initializer_list<std::type_identity_t<T>> all) {
    return all.begin()[below(static_cast<int>(all.size()))];
  }

  /// The axes of a tensor, from the innermost in memory.
  std::vector<int64_t> order(size_t rank) {
    std::vector<int64_t> axes(rank);
    std::iota(axes.rbegin(), axes.rend(), 0);
    for (size_t d = 1; d < rank; ++d) std::swap(axes[d], axes[d - below(d + 1)]);
    return axes;
  }

 private:
  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
};

inline void require(bool holds, const char* failure, const char* detail = "") {
  if (holds) return;
  std::fprintf(stderr, "%s %s\n", failure, detail);
  std::abort();
}

/// In groups.cpp.
void check_groups(Choices& choose);
