// Drivers and run-time compilers are loaded when first used, so one build works on any machine.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lanewise {

/// A shared library. It is never unloaded.
class Library {
 public:
  /// Takes the first candidate that the process has loaded already, or else the first that loads.
  /// Otherwise throws a DeviceError. Its errors end with `advice`.
  Library(const std::vector<std::string>& candidates, std::string_view advice);

  /// Throws a DeviceError if the library lacks the function.
  template <class Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name));
  }

  const std::string& path() const { return path_; }

 private:
  void* symbol(const char* name) const;

  void* handle_ = nullptr;
  std::string path_;
  std::string advice_;
};

/// The library that holds a function.
std::string file_of(const void* function);
/// Its folder, with the last slash.
std::string folder_of(const void* function);

/// The paths of the process's libraries whose names begin with `name`. Only Linux lists them.
std::vector<std::string> loaded_libraries(std::string_view name);

/// The files that match a glob pattern, newest version first. A relative pattern is tried in each
/// folder given to `add_package_folder`.
std::vector<std::string> find_libraries(const std::string& pattern);

}  // namespace lanewise
