#pragma once

#include "codegen/dialect.h"

namespace lanewise::metal {

/// None that a library would take: DLPack's Metal tensors hold a buffer, and ours an address.
inline constexpr int kDlpackType = -8;

/// The kernel's name. Its buffers are the table, at index 0, and a Part, at index 1.
inline constexpr const char* kKernelName = "run";

/// One dispatch of a launch.
struct Part {
  uint32_t items;
  uint32_t first_workgroup;
};

Dialect dialect(Flaws flaws);

/// As Backend::emit.
std::string emit(const Program& program, std::string_view target);

}  // namespace lanewise::metal
