#pragma once

#include "objects.h"

namespace lanewise {

/// A run's length, or a rectangle's two sides.
Group to_block(nb::handle block);

}  // namespace lanewise
