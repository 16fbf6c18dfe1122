#include "module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "objects.h"

namespace lanewise {
namespace {

using namespace nb::literals;

void bind_devices(nb::module_& module) {
  nb::class_<Device>(module, "Device", "A device. It equals its name, such as 'cuda:0'.")
      .def(nb::init<std::string_view>(), "name"_a)
      .def("__str__", &Device::str)
      .def("__repr__", [](Device device) { return "Device('" + device.str() + "')"; })
      .def(
          "__eq__",
          [](Device device, nb::handle other) { return device.str() == nb::str(other).c_str(); },
          "other"_a.none())
      .def("__hash__", [](Device device) { return nb::hash(nb::cast(device.str())); })
      .def("__reduce__", [](Device device) {
        return nb::make_tuple(nb::type<Device>(), nb::make_tuple(device.str()));
      });

  module.def("devices", devices, "Every device that kernels can run on.");
  module.def("describe_devices", describe_devices);
  module.def("add_package_folder", add_package_folder, "folder"_a);
  module.def(
      "synchronize",
      [](nb::handle name) {
        const Device device = to_device(name);
        const OthersMayRun others_may_run;
        synchronize(device);
      },
      "device"_a, "Waits for the work on a device's default stream.");
  module.def(
      "scratch_bytes", [](nb::handle device) { return scratch_bytes(to_device(device)); },
      "device"_a, "The bytes of scratch and tables that the library holds for a device.");
  module.def(
      "set_num_threads", set_num_threads, "count"_a,
      "Sets the CPU threads of a launch. Zero follows PyTorch's count, or else takes every core.");
  module.def("get_num_threads", get_num_threads);
  module.def("simd_targets", simd_targets, "The SIMD targets that this CPU can run, best first.");
  module.def("set_simd_target", set_simd_target, "name"_a);
  module.def("get_simd_target", get_simd_target);
}

void translate_errors(const std::exception_ptr& thrown, void* /*payload*/) {
  halt_if_thread_ends(thrown);
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace
}  // namespace lanewise

NB_MODULE(_core, module) {
  using namespace lanewise;
  // A module's kernels refer to their functions, and so to the module, until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_errors);
  bind_devices(module);
  bind_dtype(module);
  bind_tensor(module);
  bind_value(module);
  bind_autograd(module);
  bind_callable(module);
  bind_kernel(module);
  bind_bench(module);
  bind_emit(module);
  bind_kinds(module);
  bind_quantized(module);
  bind_functions(module);
  bind_reductions(module);
  bind_scaling(module);
  bind_stepper(module);
  bind_verify(module);
}
