// Compiled kernels on disk, for later processes. docs/cache.md has what a user sees of it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lanewise {

/// One compiler's binaries. Any thread or process may use the folder at any time, and nobody waits
/// for another. A fault of the disk is never an error, only a miss.
class DiskCache {
 public:
  /// `compiler` names all that decides a binary, apart from the input and the environment.
  /// `variables` are the beginnings of the names that the compiler looks up there.
  DiskCache(std::string_view compiler, std::vector<std::string> variables,
            uint64_t limit_bytes = uint64_t{1} << 30);

  /// `input` is the source, and any options that `compiler` does not name.
  std::optional<std::string> find(std::string_view input) const;
  void store(std::string_view input, std::string_view binary) const;

  template <class Compile>
  std::string find_or_compile(std::string_view input, const Compile& compile) const {
    if (std::optional<std::string> found = find(input)) return std::move(*found);
    std::string binary = compile();
    store(input, binary);
    return binary;
  }

  bool is_on() const { return !folder_.empty(); }

 private:
  std::string key_for(std::string_view input) const;

  std::string folder_;
  std::vector<std::string> variables_;
  /// What all keys begin with.
  std::string preamble_;
  uint64_t limit_bytes_;
};

/// A file's path, size and time, for a key: a compiler's version does not tell its patches apart.
std::string stamp_of(const std::string& file);
/// Those of the process's libraries whose names begin with `name`.
std::string stamps_of_loaded(std::string_view name);

}  // namespace lanewise
