// Vectors for code that must stop allocating once it is warm, such as planning a call of a new
// shape.
#pragma once

#include <cstddef>
#include <vector>

namespace lanewise {

/// Each thread keeps the small blocks that it is given back, up to 320 KiB in all, and hands them
/// out again. Any thread may give back a block.
void* take_block(size_t bytes);
void give_back_block(void* block, size_t bytes) noexcept;
/// For a moment that allocates anyway: lays in some spare blocks, for work that needs a few more
/// than any before it.
void stock_blocks();

template <class T>
struct Recycler {
  using value_type = T;

  Recycler() = default;
  template <class Other>
  Recycler(const Recycler<Other>& /*other*/) {}

  T* allocate(size_t count) {
    static_assert(alignof(T) <= __STDCPP_DEFAULT_NEW_ALIGNMENT__);
    return static_cast<T*>(take_block(count * sizeof(T)));
  }
  void deallocate(T* block, size_t count) { give_back_block(block, count * sizeof(T)); }
  bool operator==(const Recycler&) const = default;
};

template <class T>
using Recycled = std::vector<T, Recycler<T>>;

}  // namespace lanewise
