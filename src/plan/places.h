// The tensors of `out`, as a call's results.
#pragma once

#include <span>
#include <vector>

#include "lanewise/kernel.h"

namespace lanewise {

struct Places {
  /// Copies of them, or no results if any is a foreign list. A warm call allocates nothing here.
  static Results as_results(std::span<const Tensors> out);

  /// For a call that has made some of its results: puts the given ones beside those.
  static void add_to(std::vector<Results::Item>& results, std::span<const Tensors> out);

  /// A list of the Tensor that `Get` finds in each object. Unlike a foreign one, it is given back.
  template <auto Get, class Object>
  static Tensors list_of(std::span<const Object> objects) {
    static constexpr auto kOwn = [](const void* first, size_t index) -> const Tensor& {
      return (static_cast<const Object*>(first)[index].*Get)();
    };
    const auto fetch = [](const void* first, size_t index) { return kOwn(first, index).view(); };
    Tensors list(objects.data(), fetch, objects.size(), true);
    list.own_ = kOwn;
    return list;
  }
};

}  // namespace lanewise
