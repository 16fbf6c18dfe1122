// Memory for a call's tables and scratch, lent again once its last use has ended.
#pragma once

#include <cstddef>
#include <list>
#include <memory>

#include "backends/sycl/api.h"

namespace lanewise::sycl {

/// It takes one caller at a time.
class Pool {
 public:
  struct Block {
    std::shared_ptr<std::byte> memory;
    size_t bytes;
    /// The borrower sets these two.
    size_t queue = 0;
    Event last_use{};
  };

  Pool(Driver& driver, Place place) : driver_(driver), place_(place) {}

  /// A block for work that will follow all earlier work on `queue`. The host may write to a pinned
  /// block at once.
  Block& lend(size_t bytes, size_t queue);

  /// Memory that is never taken back: nothing tells us when a recorded graph is destroyed.
  std::byte* give(size_t bytes);

  /// Frees the blocks that are not in use.
  void trim();

  size_t bytes() const;

 private:
  Driver& driver_;
  Place place_;
  /// The longest unused comes first.
  std::list<Block> blocks_;
  size_t given_bytes_ = 0;
};

}  // namespace lanewise::sycl
