#pragma once

#include "objects.h"

namespace lanewise {

/// What `x.dtype` gives: a lanewise._dtype.DTypeName.
nb::object dtype_object(DType dtype);

}  // namespace lanewise
