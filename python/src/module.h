// The parts of lanewise._core.
#pragma once

#include <nanobind/nanobind.h>

namespace lanewise {

void bind_dtype(nanobind::module_& module);
void bind_tensor(nanobind::module_& module);
void bind_value(nanobind::module_& module);
void bind_callable(nanobind::module_& module);
void bind_kernel(nanobind::module_& module);
void bind_autograd(nanobind::module_& module);
void bind_bench(nanobind::module_& module);
void bind_emit(nanobind::module_& module);
void bind_kinds(nanobind::module_& module);
void bind_quantized(nanobind::module_& module);
void bind_functions(nanobind::module_& module);
void bind_reductions(nanobind::module_& module);
void bind_scaling(nanobind::module_& module);
void bind_stepper(nanobind::module_& module);
void bind_verify(nanobind::module_& module);

}  // namespace lanewise
