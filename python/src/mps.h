// PyTorch's `mps` tensors, in place on Metal.
//
// PyTorch's command queue is not public, and it holds work that it has not committed. So our work
// goes to a queue of our own, between two waits.
#pragma once

#include "backends/metal/dialect.h"
#include "dlpack.h"
#include "lanewise/plan.h"

namespace lanewise::mps {

inline bool is_metal(Device device) { return device.dlpack_type() == metal::kDlpackType; }

/// For one call. PyTorch may lay a new buffer over a freed one, so the result retains the buffer
/// only as long as it keeps the object alive.
Tensor borrow(const dlpack::Exchange& exchange, nanobind::handle object);

/// For any length of time: it follows PyTorch's work so far, and goes back when ours has ended.
Tensor keep(const dlpack::Exchange& exchange, nanobind::handle object);

/// Waits for PyTorch's work, launches, and waits for the launch.
void run(Plan& plan);

}  // namespace lanewise::mps
