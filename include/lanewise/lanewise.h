// All of lanewise.
#pragma once

#include "lanewise/activations.h"
#include "lanewise/cast.h"
#include "lanewise/device.h"
#include "lanewise/dtype.h"
#include "lanewise/error.h"
#include "lanewise/kernel.h"
#include "lanewise/norm.h"
#include "lanewise/optim.h"
#include "lanewise/plan.h"
#include "lanewise/quantized.h"
#include "lanewise/scaling.h"
#include "lanewise/select.h"
#include "lanewise/step.h"
#include "lanewise/tensor.h"
#include "lanewise/value.h"
