#include "core/recycled.h"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <utility>

namespace lanewise {
namespace {

// A shelf holds blocks of one size, a power of two. Larger ones go straight to the heap.
constexpr size_t kSmallest = 32;
constexpr size_t kShelfBytes = 32 << 10;
#if !defined(__has_feature)
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
constexpr size_t kShelves = 0;  // the sanitizer must see each block's true size and life
#else
constexpr size_t kShelves = 10;
#endif

struct Block {
  Block* next;
};

struct Shelf {
  Block* first = nullptr;
  /// The bytes that it may still keep. None before a Keeper is made, or after it has gone.
  size_t room = 0;
};

// These have no destructor, since other objects give blocks back while the thread ends.
thread_local std::array<Shelf, kShelves> shelves;
thread_local bool has_opened = false;

struct Keeper {
  Keeper() { shelves.fill({nullptr, kShelfBytes}); }
  ~Keeper() {
    for (Shelf& shelf : shelves) {
      shelf.room = 0;
      while (shelf.first != nullptr)
        ::operator delete(std::exchange(shelf.first, shelf.first->next));
    }
  }
};

size_t shelf_for(size_t bytes) {
  return std::bit_width((std::max(bytes, kSmallest) - 1) / kSmallest);
}

}  // namespace

void* take_block(size_t bytes) {
  const size_t index = shelf_for(bytes);
  if (index >= shelves.size()) return ::operator new(bytes);
  Shelf& shelf = shelves[index];
  if (shelf.first != nullptr) {
    shelf.room += kSmallest << index;
    return std::exchange(shelf.first, shelf.first->next);
  }
  if (!std::exchange(has_opened, true)) thread_local const Keeper keeper;
  return ::operator new(kSmallest << index);
}

void give_back_block(void* block, size_t bytes) noexcept {
  const size_t index = shelf_for(bytes);
  if (index >= shelves.size() || shelves[index].room == 0) return ::operator delete(block);
  Shelf& shelf = shelves[index];
  shelf.room -= kSmallest << index;
  shelf.first = new (block) Block{shelf.first};
}

void stock_blocks() {
  constexpr size_t kLargest = 1024;
  std::array<void*, 16> spares{};
  for (size_t bytes = kSmallest; bytes <= kLargest; bytes *= 2) {
    for (void*& spare : spares) spare = take_block(bytes);
    for (void* const spare : spares) give_back_block(spare, bytes);
  }
}

}  // namespace lanewise
