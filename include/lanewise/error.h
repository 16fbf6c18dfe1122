// Every failure is an exception. Exhausted memory is an OutOfMemory, a kind of std::bad_alloc.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

namespace lanewise {

/// An argument has a wrong value, shape, device or place in memory. Nothing was written.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument has a wrong dtype or kind. Nothing was written.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A device, its driver or its compiler is missing or has failed.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // copies without throwing
};

}  // namespace lanewise
