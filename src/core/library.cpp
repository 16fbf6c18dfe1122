#include "core/library.h"

#include <dlfcn.h>
#ifdef __linux__
#include <link.h>
#endif

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {

Library::Library(const std::vector<std::string>& candidates, std::string_view advice)
    : advice_(advice) {
  std::string failure = candidates.front() + " was not found";
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const std::string& candidate : candidates) {
      handle_ = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL | only_if_loaded);
      path_ = candidate;
      if (handle_ != nullptr) return;
      // A library that is there but broken, or lacks another, is the one to tell of.
      const char* const cause = dlerror();
      if (cause != nullptr && !std::string_view(cause).starts_with(candidate + ": cannot open")) {
        failure = text(candidate, " could not be loaded (", cause, ")");
      }
    }
  }
  throw DeviceError(text(failure, "; ", advice));
}

void* Library::symbol(const char* name) const {
  if (void* found = dlsym(handle_, name)) return found;
  throw DeviceError(text(path_, " is too old: it lacks ", name, "; ", advice_));
}

std::string file_of(const void* function) {
  Dl_info found{};
  return dladdr(function, &found) != 0 ? found.dli_fname : "";
}

std::string folder_of(const void* function) {
  const std::string path = file_of(function);
  return path.substr(0, path.rfind('/') + 1);
}

std::vector<std::string> loaded_libraries(std::string_view name) {
  std::vector<std::string> paths;
#ifdef __linux__
  const auto note = [](dl_phdr_info* library, size_t /*size*/, void* found) {
    static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &paths);
#endif
  std::erase_if(paths, [&](std::string_view path) {
    return !path.substr(path.rfind('/') + 1).starts_with(name);
  });
  return paths;
}

}  // namespace lanewise
