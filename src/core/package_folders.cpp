// Apart from library.cpp, which the SYCL module has a copy of, and which so must keep no state.
#include <glob.h>

#include <utility>

#include "core/library.h"
#include "core/lock.h"
#include "core/text.h"
#include "lanewise/device.h"

namespace lanewise {
namespace {

std::vector<std::string>& roots() {
  static std::vector<std::string> folders;
  return folders;
}

}  // namespace

void add_package_folder(std::string folder) {
  const std::scoped_lock lock(setup_mutex());
  roots().push_back(std::move(folder));
}

std::vector<std::string> find_libraries(const std::string& pattern) {
  const std::scoped_lock lock(setup_mutex());
  std::vector<std::string> found;
  for (const std::string& root : pattern.starts_with('/') ? std::vector<std::string>(1) : roots()) {
    glob_t matches{};
    if (glob(text(root, root.empty() ? "" : "/", pattern).c_str(), 0, nullptr, &matches) == 0) {
      for (size_t i = matches.gl_pathc; i > 0; --i) found.emplace_back(matches.gl_pathv[i - 1]);
    }
    globfree(&matches);
  }
  return found;
}

}  // namespace lanewise
