// lanewise on the caller's sycl::queue. It needs none of SYCL's headers.
#pragma once

#include "lanewise/device.h"

namespace lanewise {

/// The device for the memory of a queue's context: `sycl_device({&queue})`.
///
/// In its platform's default context that is one of `devices()`. Any other context, and a
/// sub-device, gets a name of its own and is kept until the process ends.
Device sycl_device(Stream queue);

}  // namespace lanewise
