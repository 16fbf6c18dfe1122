// 8-bit state: a code for each element, and a power of two for each block of a row.
#pragma once

#include "formats/storage.h"
#include "lanewise/kernel.h"

namespace lanewise {

inline constexpr int64_t kCodedBlock = 32;
/// The byte of the smallest scale, which a block of zeros has.
inline constexpr int kSmallestScale = 1;

/// A Stored's `own` is the code, and its `companion` the scales. Writing needs noise.
struct CodedStorage : Storage {
  /// Of (values, codes, scales), all matrices. For state that comes from elsewhere, and so is
  /// rounded only once: to nearest.
  Kernel encode;
  /// Of the same. It writes the values.
  Kernel decode;
};

/// float8_e4m3fn.
const CodedStorage& signed_codes();
/// For squares: the root, as an unsigned float with 4 bits each of exponent and mantissa.
const CodedStorage& root_codes();

}  // namespace lanewise
