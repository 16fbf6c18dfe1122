// Holds a kernel with groups to the oracle. A sweep cannot, since it judges each element alone.
#pragma once

#include "lanewise/kernel.h"
#include "lanewise/verify.h"
#include "tools/verify/oracle_groups.h"

namespace lanewise::verify {

/// How a matrix lies in memory. An unaligned one starts one element into its allocation, and a
/// strided one takes every second element.
enum class Storage : uint8_t { Dense, Unaligned, Strided, Transposed };

struct GroupCheck {
  std::string name;
  std::vector<Sides> inputs;
  std::function<Results(std::span<const Tensor>)> run;
  /// The results in float32, before they are rounded to `type`.
  std::function<std::vector<Matrix>(std::span<const Matrix>)> reference;
  /// Of every input and result.
  DType type = DType::Float32;
  Storage storage = Storage::Dense;
};

/// Runs on several kinds of seeded input. The operands of a failure say where it is: which result,
/// which row and which column.
Report run_on(Device device, const GroupCheck& check, const Options& options);

}  // namespace lanewise::verify
