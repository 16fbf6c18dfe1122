// Whether strided tensors share a byte. The exact question is NP-hard, so the search is bounded.
#pragma once

#include <cstdint>

#include "lanewise/tensor.h"

namespace lanewise {

enum class Overlap : uint8_t { No, Yes, Undecided };

/// Whether two of a tensor's own elements are one.
Overlap self_overlap(const View& view);

/// Neither tensor is empty.
Overlap overlap(const View& a, uint64_t a_address, const View& b, uint64_t b_address);

}  // namespace lanewise
