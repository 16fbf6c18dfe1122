#pragma once

#include "codegen/dialect.h"

namespace lanewise::vulkan {

/// None that a library would take: DLPack's Vulkan tensors hold a buffer, and ours an address.
inline constexpr int kDlpackType = -7;

/// The push constants open with two 32-bit words: the number of the dispatch's first workgroup, and
/// the table's items. The table's words follow if they are inline, and otherwise its address.
inline constexpr int kHeaderBytes = 8;
inline constexpr int kLeastPushBytes = 128;
inline constexpr int kMostPushBytes = 256;

struct Target {
  Flaws flaws{};
  int push_bytes = kLeastPushBytes;
  bool is_cpu = false;
  /// As Dialect::subgroup.
  int subgroup = 1;
};

Source glsl(const Program& program, const Target& target);

/// As Backend::emit.
std::string emit(const Program& program, std::string_view target);

}  // namespace lanewise::vulkan
