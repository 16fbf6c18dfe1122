// An entry is a file: the whole key, the binary, and a hash of both. It is named by the key's hash.
// It is written under a name of its own and then renamed. Nothing is synced, since the hash shows
// what a crash has left incomplete.
#include "backends/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <random>
#include <utility>

#include "core/library.h"
#include "core/text.h"

extern "C" char** environ;  // NOLINT(readability-redundant-declaration): macOS declares none

namespace lanewise {
namespace {

namespace fs = std::filesystem;

/// Begins the name of each entry and draft. No other file is ever evicted.
constexpr std::string_view kPrefix = "kernel-";
/// This file has a byte for each page that the entries take, so writers count by appending, with
/// no lock. Each eviction sets it right.
constexpr const char* kTally = "tally";

uint64_t pages_of(uint64_t bytes) { return (bytes + 4095) / 4096; }

/// An open file or folder. If it did not open, each operation on it fails.
class File {
 public:
  /// It follows no link, and does not wait for the other end of a pipe.
  File(int folder, const std::string& name, int flags)
      : handle_(openat(folder, name.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600)) {}
  ~File() {
    if (handle_ >= 0) close(handle_);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int handle() const { return handle_; }

  /// Whether this user alone can change it. An entry is code, which the process will run.
  bool is_private() const {
    struct stat status {};
    return fstat(handle_, &status) == 0 && status.st_uid == geteuid() &&
           (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  }

  uint64_t size() const { return std::max<off_t>(lseek(handle_, 0, SEEK_END), 0); }

  std::string read(size_t bytes) const {
    std::string content(bytes, '\0');
    content.resize(std::max<ssize_t>(pread(handle_, content.data(), bytes, 0), 0));
    return content;
  }

  bool write(std::string_view content) const {
    return std::cmp_equal(::write(handle_, content.data(), content.size()), content.size());
  }

 private:
  int handle_;
};

/// Within its scope, a write past `ulimit -f` fails as on a full disk, and does not end the
/// process.
class NoSizeSignal {
 public:
  NoSizeSignal() {
    sigemptyset(&signal_);
    sigaddset(&signal_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signal_, &before_);
  }
  ~NoSizeSignal() {
    sigset_t pending;
    sigpending(&pending);
    if (int taken = 0; sigismember(&pending, SIGXFSZ) == 1) sigwait(&signal_, &taken);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }
  NoSizeSignal(const NoSizeSignal&) = delete;
  NoSizeSignal& operator=(const NoSizeSignal&) = delete;

 private:
  sigset_t signal_{};
  sigset_t before_{};
};

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Empty for no cache. Each user gets a folder, so that several can name one place.
std::string chosen_folder() {
  fs::path place = variable("LANEWISE_CACHE");
  if (place == "off") return "";
  if (place.empty()) {
    place = variable("XDG_CACHE_HOME");
    if (!place.is_absolute()) place = fs::path(variable("HOME")) / ".cache";
    if (!place.is_absolute()) return "";
  }
  std::error_code ignored;
  return fs::absolute(place / text("lanewise-", geteuid()), ignored);
}

/// With its length, so that no key is the beginning of another.
std::string field(std::string_view content) { return text(content.size(), "\n", content, "\n"); }

std::string settings_of(const std::vector<std::string>& variables) {
  std::vector<std::string> found;
  for (char** next = environ; next != nullptr && *next != nullptr; ++next) {
    const std::string_view setting = *next;
    const auto begins_it = [&](const std::string& start) { return setting.starts_with(start); };
    if (std::ranges::any_of(variables, begins_it)) found.push_back(field(setting));
  }
  std::ranges::sort(found);
  return field(join(found, ""));
}

size_t hash_of(std::string_view content) { return std::hash<std::string_view>()(content); }

std::string name_for(std::string_view key) { return text(kPrefix, hash_of(key)); }

std::string checksum_of(std::string_view content) {
  const size_t hash = hash_of(content);
  return {reinterpret_cast<const char*>(&hash), sizeof(hash)};
}

/// Ranks on several hosts or in containers share a folder, and may have the same process id.
std::string unique_word() {
  std::random_device random;
  return text(random(), "-", random());
}

/// Removes the entries that were used longest ago, until at most `most_pages` are left. A draft
/// whose writer was killed goes the same way. Gives the pages that are left.
uint64_t evict(const File& folder, uint64_t most_pages) {
  struct Entry {
    time_t used;
    std::string name;
    uint64_t pages;
  };
  std::vector<Entry> entries;
  uint64_t pages = 0;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(
      fdopendir(fcntl(folder.handle(), F_DUPFD_CLOEXEC, 0)), closedir);
  while (const dirent* const file = listing ? readdir(listing.get()) : nullptr) {
    struct stat status {};
    if (std::string_view(file->d_name).starts_with(kPrefix) &&
        fstatat(folder.handle(), file->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
      entries.push_back({status.st_mtime, file->d_name, pages_of(status.st_size)});
      pages += entries.back().pages;
    }
  }
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.used, entry.name); });
  for (auto oldest = entries.begin(); pages > most_pages; ++oldest) {
    unlinkat(folder.handle(), oldest->name.c_str(), 0);
    pages -= oldest->pages;
  }
  return pages;
}

/// Counts a new entry, and says whether it may be written. The folder is read only when the tally
/// is lost or full. Then a quarter of the limit is freed, so that many writes follow without that.
bool make_room(const File& folder, uint64_t pages, uint64_t limit) {
  const File tally(folder.handle(), kTally, O_WRONLY | O_CREAT | O_APPEND);
  if (pages > limit / 4) return false;
  if (const uint64_t counted = tally.size(); counted == 0 || counted + pages > limit) {
    const uint64_t left = evict(folder, limit - limit / 4);
    const uint64_t added_meanwhile = std::max(tally.size(), counted) - counted;
    if (ftruncate(tally.handle(), static_cast<off_t>(left + added_meanwhile)) != 0) return false;
  }
  return tally.write(std::string(pages, '\0'));
}

}  // namespace

// One compiler reads its variables when it starts and another for each kernel, so a key has both.
DiskCache::DiskCache(std::string_view compiler, std::vector<std::string> variables,
                     uint64_t limit_bytes)
    : folder_(chosen_folder()),
      variables_(std::move(variables)),
      preamble_("lanewise kernel 1\n" + field(compiler) + settings_of(variables_)),
      limit_bytes_(limit_bytes) {}

std::string DiskCache::key_for(std::string_view input) const {
  return preamble_ + settings_of(variables_) + field(input);
}

std::optional<std::string> DiskCache::find(std::string_view input) const {
  if (!is_on()) return {};
  const File folder(AT_FDCWD, folder_, O_RDONLY | O_DIRECTORY);
  if (!folder.is_private()) return {};
  const std::string key = key_for(input);
  const File file(folder.handle(), name_for(key), O_RDONLY);
  if (!file.is_private() || file.size() > limit_bytes_ / 4) return {};

  const std::string entry = file.read(file.size());
  if (entry.size() < key.size() + sizeof(size_t) || !entry.starts_with(key)) return {};
  const std::string_view content(entry.data(), entry.size() - sizeof(size_t));
  if (!entry.ends_with(checksum_of(content))) return {};
  futimens(file.handle(), nullptr);  // for eviction: many file systems keep no time of access
  return std::string(content.substr(key.size()));
}

void DiskCache::store(std::string_view input, std::string_view binary) const {
  if (!is_on()) return;
  std::error_code ignored;
  fs::create_directories(fs::path(folder_).parent_path(), ignored);
  mkdir(folder_.c_str(), 0700);
  const File folder(AT_FDCWD, folder_, O_RDONLY | O_DIRECTORY);
  if (!folder.is_private()) return;

  std::string entry = key_for(input);
  const std::string name = name_for(entry);
  entry += binary;
  entry += checksum_of(entry);
  const NoSizeSignal no_signal;
  if (!make_room(folder, pages_of(entry.size()), pages_of(limit_bytes_))) return;
  const std::string draft = text(name, ".", unique_word());
  const bool written = File(folder.handle(), draft, O_WRONLY | O_CREAT | O_EXCL).write(entry);
  if (!written || renameat(folder.handle(), draft.c_str(), folder.handle(), name.c_str()) != 0) {
    unlinkat(folder.handle(), draft.c_str(), 0);
  }
}

std::string stamp_of(const std::string& file) {
  try {
    const auto time = static_cast<int64_t>(fs::last_write_time(file).time_since_epoch().count());
    return text(fs::canonical(file).string(), " ", fs::file_size(file), " ", time, "\n");
  } catch (const fs::filesystem_error&) {
    return unique_word();  // a compiler that cannot be identified matches no other
  }
}

std::string stamps_of_loaded(std::string_view name) {
  std::string stamps;
  for (const std::string& library : loaded_libraries(name)) stamps += stamp_of(library);
  return stamps;
}

}  // namespace lanewise
