// Times operations on any device, from C++.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "lanewise/device.h"

namespace lanewise::bench {

/// At this size the step runs on gpt2's tensors; at a smaller one they shrink in proportion.
inline constexpr int64_t kFullSize = int64_t{1} << 28;
/// rope turns pairs.
inline constexpr int64_t kLeastSize = 2;

struct Timing {
  /// The fewest bytes that the job must move.
  int64_t bytes;
  /// The median of warm calls, each with its synchronization.
  double seconds;
};

/// The first is the copy, which is the limit for the others.
std::vector<std::string> names();

/// The CPU, and each device that opens and is not a driver on the CPU.
std::vector<Device> real_devices();

/// The elements of a tensor that the device copies in some milliseconds, up to kFullSize.
int64_t fitting_size(Device device);

/// `size` is a power of two from kLeastSize to kFullSize.
std::vector<Timing> measure(Device device, std::span<const std::string> names, int64_t size);

}  // namespace lanewise::bench
