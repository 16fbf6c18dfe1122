#include "profiler.h"

namespace lanewise {

bool is_profiling() {
  static PyObject* const module_name = PyUnicode_InternFromString("torch.autograd.profiler");
  static PyObject* const flag = PyUnicode_InternFromString("_is_profiler_enabled");
  static PyObject* globals = nullptr;
  if (globals == nullptr) {
    PyObject* const module = PyDict_GetItemWithError(PyImport_GetModuleDict(), module_name);
    if (module == nullptr || !PyModule_Check(module)) return false;
    globals = Py_NewRef(PyModule_GetDict(module));
  }
  return PyDict_GetItemWithError(globals, flag) == Py_True;
}

// Unlike record_function, this range counts as an operator, and so owns its kernels' time.
ProfiledRange::ProfiledRange(const std::string& name)
    : range_(nb::module_::import_("torch._C._profiler")
                 .attr("_RecordFunctionFast")(nb::str(("lanewise::" + name).c_str()))) {
  range_.attr("__enter__")();
}

ProfiledRange::~ProfiledRange() {
  PyObject* const result =
      PyObject_CallMethod(range_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
  if (result == nullptr) PyErr_WriteUnraisable(range_.ptr());
  Py_XDECREF(result);
}

}  // namespace lanewise
