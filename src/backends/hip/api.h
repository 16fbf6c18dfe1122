// The parts of the HIP runtime and of hipRTC that are used, loaded at run time.
#pragma once

#include <array>
#include <string>

#include "backends/cuda_hip/api.h"

namespace lanewise::hip {

using cuda_hip::Handle;
using cuda_hip::Status;

/// hipDeviceProp_t. The revision in the name of the function that fills it fixes this layout.
struct alignas(8) Properties {
  std::array<char, 1160> before;
  std::array<char, 256> target;
  std::array<char, 56> after;
};

inline constexpr int kWarpSizeAttribute = 87;

class Driver final : public cuda_hip::Driver {
 public:
  Status (*current_device)(int*) = nullptr;
  Status (*set_device)(int) = nullptr;

  Driver();

  /// A processor and its modes, such as "gfx90a:sramecc+:xnack-".
  std::string target_of(int device) const;
  /// "6.3".
  std::string release() const;

  uint64_t identify(Handle stream) const override;
  bool has_happened(Handle event) const override;
  void after_graph(Handle graph, void* loan, void (*release)(void*)) const override;

 protected:
  const char* explain(Status status) const override;

 private:
  Status (*version_)(int*) = nullptr;
  Status (*properties_)(void*, int) = nullptr;
  Status (*take_last_error_)() = nullptr;
  const char* (*error_string_)(Status) = nullptr;
};

/// Loads the runtime, or throws a DeviceError that says what is missing. It needs no GPU.
const Driver& driver();

/// Loads hipRTC in the same way.
void load_compiler();

/// A code object for a target. It needs no GPU either.
std::string compile(const std::string& source, const std::string& target);

}  // namespace lanewise::hip
