#pragma once

#include <cstdint>

namespace lanewise {

/// The shape that a layer asks of a tensor, where broadcasting would hide a mistake.
enum class Fit : uint8_t {
  Any,
  Same,   // that of the first tensor
  Row,    // as wide as the first, and broadcast to it
  Table,  // as wide as the table before it, no wider than the first, and otherwise broadcast to the
          // first
  PerRow,  // that of the first, but one element wide. The caller gave it without that axis; if it
           // is itself the first, `out` too
};

}  // namespace lanewise
