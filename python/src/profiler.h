// A launch as a range in PyTorch's profiler.
#pragma once

#include <string>

#include "objects.h"

namespace lanewise {

/// Costs one look into a dict.
bool is_profiling();

/// Shows as "lanewise::" and the name, until the end of the scope.
class ProfiledRange {
 public:
  explicit ProfiledRange(const std::string& name);
  ~ProfiledRange();
  ProfiledRange(const ProfiledRange&) = delete;
  ProfiledRange& operator=(const ProfiledRange&) = delete;

 private:
  nb::object range_;
};

}  // namespace lanewise
