// Which of a machine's copies of NVRTC compiles for a GPU, and for which architecture.
#pragma once

#include <string>

namespace lanewise::cuda {

struct Nvrtc;

struct Target {
  const Nvrtc* nvrtc;
  /// Such as 90. The source may use only what this one has, which can be less than the GPU has.
  int architecture;
  /// Whether the result is PTX, which the driver compiles further, or else machine code.
  bool is_ptx;

  /// "NVRTC 13.0".
  std::string name() const;
  /// "sm_90", or "compute_90" for PTX.
  std::string option() const;
  /// A module's image.
  std::string compile(const std::string& source) const;
};

/// The newest architecture that the GPU runs and some NVRTC has. Without one, throws a DeviceError
/// that says what to install.
Target target_for(int gpu_architecture);

}  // namespace lanewise::cuda
