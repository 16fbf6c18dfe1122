// How an optimizer's values are kept between steps. A rule computes on what `read` gives, and
// never learns the format.
#pragma once

#include <functional>
#include <span>

#include "lanewise/value.h"

namespace lanewise {

/// What a trace has of one stored value.
struct Stored {
  /// The element of the value's own tensor.
  Value own;
  /// The element of the second tensor, in a format that has one.
  Value companion{};
};

/// Gives 32 random bits for an element, if rounding is stochastic. Otherwise it is empty.
using Noise = std::function<Value()>;

struct Storage {
  Value (*read)(const Stored& from);
  void (*write)(const Stored& to, Value value, const Noise& noise);
};

/// The value itself, rounded once to its tensor's dtype.
const Storage& plain_storage();

/// Master weights: a 16-bit parameter, and a companion that completes it to float32.
struct MasterStorage : Storage {
  /// The dtype of the parameters that are kept this way.
  DType param;
  /// The companion's name among the state, and its dtype.
  const char* name;
  DType dtype;
  /// Whether the companion starts as a copy of the parameter, or else as zeros.
  bool starts_as_copy;
};

inline constexpr size_t kMasterStorages = 2;

/// For float16 and for bfloat16, in the order of PrecisionState's lists.
std::span<const MasterStorage, kMasterStorages> master_storages();

}  // namespace lanewise
