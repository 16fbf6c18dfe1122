// Giving up the interpreter lock, in a thread that may never get it back.
//
// Before 3.14, a Python that is shutting down ends a daemon thread when that asks for the lock. It
// does so by unwinding the thread's stack, which aborts the process at a destructor, and elsewhere
// frees Python's objects without the lock. So the thread stops where it is, as in later versions.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>

namespace lanewise {

/// The unwinding of a thread is the only exception that has no exception_ptr.
inline void halt_if_thread_ends(const std::exception_ptr& caught) {
  while (!caught) pause();
}

/// Calls a function that may ask for the lock, as any Python code may.
template <class Function>
auto or_halt(const Function& function) {
  try {
    return function();
  } catch (...) {
    halt_if_thread_ends(std::current_exception());
    throw;
  }
}

/// Releases the lock until the end of the scope.
class OthersMayRun {
 public:
  OthersMayRun() = default;
  ~OthersMayRun() {  // NOLINT(bugprone-exception-escape): a C function throws nothing else
    or_halt([this] { PyEval_RestoreThread(state_); });
  }
  OthersMayRun(const OthersMayRun&) = delete;
  OthersMayRun& operator=(const OthersMayRun&) = delete;

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace lanewise
