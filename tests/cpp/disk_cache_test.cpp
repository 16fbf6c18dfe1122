// The cache's folder under every mishap. tests/python/test_cache.py has the back ends' use of it.
#include "backends/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <sstream>
#include <thread>

namespace {

namespace fs = std::filesystem;
using lanewise::DiskCache;
using std::nullopt;

// No test of this program, however it is started, uses the user's own cache.
[[maybe_unused]] const int kTurnedOff = setenv("LANEWISE_CACHE", "off", 1);

constexpr uid_t kNobody = 65534;
constexpr size_t kPage = 4096;

std::string read(const fs::path& file) {
  std::stringstream content;
  content << std::ifstream(file).rdbuf();
  return content.str();
}

void write(const fs::path& file, const std::string& content) { std::ofstream(file) << content; }

/// Runs each function in a process of its own, all at once. Each must give true.
void in_processes(const std::vector<std::function<bool()>>& functions) {
  std::vector<pid_t> children;
  for (const auto& function : functions) {
    children.push_back(fork());
    if (children.back() == 0) _exit(function() ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

class Disk : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "lanewise-test-XXXXXX";
    place_ = mkdtemp(name.data());
    set("LANEWISE_CACHE", place_.c_str());
  }

  void TearDown() override {
    for (const auto& [name, value] : before_) {
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }
    fs::remove_all(place_);
  }

  /// Until the end of the test. Null removes the variable.
  void set(const char* name, const char* value) {
    const char* const old = getenv(name);
    before_.try_emplace(name, old != nullptr ? std::optional<std::string>(old) : nullopt);
    value != nullptr ? setenv(name, value, 1) : unsetenv(name);
  }

  static DiskCache cache(uint64_t limit = 1 << 20) { return {"cc 1", {"TEST_CC_"}, limit}; }

  static std::string own_name() { return "lanewise-" + std::to_string(geteuid()); }
  const fs::path& place() const { return place_; }
  fs::path folder() const { return place_ / own_name(); }

  std::set<fs::path> entries() const {
    std::set<fs::path> found;
    for (const fs::path& file : fs::directory_iterator(folder())) {
      if (file.filename().string().starts_with("kernel-")) found.insert(file);
    }
    return found;
  }

  size_t bytes_held() const {
    size_t bytes = 0;
    for (const fs::path& file : entries()) bytes += fs::file_size(file);
    return bytes;
  }

  /// Stores an entry, and gives its file.
  fs::path add(const DiskCache& to, const std::string& input, const std::string& binary) const {
    const std::set<fs::path> old = fs::exists(folder()) ? entries() : std::set<fs::path>();
    to.store(input, binary);
    for (const fs::path& file : entries()) {
      if (!old.contains(file)) return file;
    }
    throw std::runtime_error("nothing was stored");
  }

 private:
  fs::path place_;
  std::map<std::string, std::optional<std::string>> before_;
};

TEST_F(Disk, CompilesOnce) {
  const std::string binary("a\0b\n", 4);
  int compiled = 0;
  for (int run = 0; run < 3; ++run) {
    EXPECT_EQ(cache().find_or_compile("source", [&] { return ++compiled, binary; }), binary);
  }
  EXPECT_EQ(compiled, 1);
}

TEST_F(Disk, EachPartOfTheKeyCounts) {
  set("TEST_CC_FLAGS", "-O1");
  const DiskCache first = cache();
  first.store("source", "binary");
  EXPECT_EQ(first.find("source "), nullopt);
  EXPECT_EQ(DiskCache("cc 2", {"TEST_CC_"}).find("source"), nullopt);
  set("TEST_OTHER_FLAGS", "-O2");
  EXPECT_EQ(cache().find("source"), "binary");

  // The compiler may have read the variable at its start, or may read it now.
  set("TEST_CC_FLAGS", "-O2");
  const DiskCache second = cache();
  EXPECT_EQ(first.find("source"), nullopt);
  EXPECT_EQ(second.find("source"), nullopt);
  set("TEST_CC_FLAGS", "-O1");
  EXPECT_EQ(second.find("source"), nullopt);
  EXPECT_EQ(first.find("source"), "binary");
}

TEST_F(Disk, AStampChangesWithItsFile) {
  const fs::path file = place() / "compiler";
  EXPECT_NE(lanewise::stamp_of(file), lanewise::stamp_of(file)) << "a missing file matches none";
  write(file, "one");
  const std::string stamp = lanewise::stamp_of(file);
  const fs::file_time_type time = fs::last_write_time(file);
  EXPECT_EQ(lanewise::stamp_of(place() / "." / "compiler"), stamp);
  fs::last_write_time(file, time + std::chrono::seconds(1));
  EXPECT_NE(lanewise::stamp_of(file), stamp);
  write(file, "other");
  fs::last_write_time(file, time);
  EXPECT_NE(lanewise::stamp_of(file), stamp);
}

TEST_F(Disk, ADamagedEntryIsAMissAndIsReplaced) {
  const fs::path file = add(cache(), "source", "binary");
  const std::string whole = read(file);
  // The last is a sound entry, as if the hashes of two keys were equal.
  std::vector<std::string> damaged{whole + '\0', whole + whole, std::string(whole.size(), '\0'),
                                   read(add(cache(), "sourcf", "binary"))};
  for (size_t at = 0; at < whole.size(); ++at) {
    damaged.push_back(whole.substr(0, at));
    for (int bit = 0; bit < 8; ++bit) {
      damaged.emplace_back(whole)[at] = static_cast<char>(whole[at] ^ (1 << bit));
    }
  }
  for (const std::string& content : damaged) {
    write(file, content);
    ASSERT_EQ(cache().find("source"), nullopt) << content;
  }
  cache().store("source", "binary");
  EXPECT_EQ(cache().find("source"), "binary");
}

TEST_F(Disk, OtherThingsInPlaceOfAFileAreAMiss) {
  const fs::path outside = place() / "precious";
  write(outside, "as it was");
  const std::vector<std::function<void(const fs::path&)>> makers{
      [](const fs::path& at) { fs::create_directory(at); },
      [](const fs::path& at) { mkfifo(at.c_str(), 0600); },
      [&](const fs::path& at) { fs::create_symlink(outside, at); },
      [](const fs::path& at) { write(at, ""), fs::resize_file(at, uint64_t{1} << 40); }};
  for (const auto& make : makers) {
    for (const fs::path& file : {add(cache(), "source", "binary"), folder() / "tally"}) {
      fs::remove(file);
      make(file);
      if (file.filename() != "tally") {
        EXPECT_EQ(cache().find("source"), nullopt);
      }
      cache().store("source", "binary");
      EXPECT_EQ(cache().find_or_compile("source", [] { return "binary"; }), "binary");
    }
    EXPECT_LE(entries().size(), 1) << "a draft is left";
    EXPECT_EQ(read(outside), "as it was");
    fs::remove_all(folder());
  }
}

TEST_F(Disk, AFileInPlaceOfTheFolderIsLeftAlone) {
  write(folder(), "as it was");
  for (const fs::path& named : {place(), folder(), folder() / "below"}) {
    set("LANEWISE_CACHE", named.c_str());
    cache().store("source", "binary");
    EXPECT_EQ(cache().find("source"), nullopt);
  }
  EXPECT_EQ(read(folder()), "as it was");
}

TEST_F(Disk, AFolderThatIsRemovedComesBack) {
  const DiskCache open = cache();
  open.store("source", "binary");
  fs::remove_all(place());
  EXPECT_EQ(open.find("source"), nullopt);
  open.store("source", "binary");
  EXPECT_EQ(open.find("source"), "binary");
}

TEST_F(Disk, AReadOnlyFolderStillServes) {
  fs::permissions(place(), fs::perms::all);
  in_processes({[&] {
    if (geteuid() == 0 && setuid(kNobody) != 0) return false;  // root may write anywhere
    chmod(add(cache(), "old", "binary").c_str(), 0400);
    chmod(folder().c_str(), 0500);
    cache().store("new", "binary");
    const bool serves = cache().find("old") == "binary" && !cache().find("new");
    chmod(folder().c_str(), 0700);
    return serves;
  }});
}

TEST_F(Disk, AFullDiskLeavesNoDraft) {
  cache().store("old", "binary");
  for (const rlim_t room : {0, 1, 1000}) {
    in_processes({[&] {
      const rlimit limit{room, room};
      setrlimit(RLIMIT_FSIZE, &limit);
      cache().store("new", std::string(2000, 'b'));
      return cache().find("old") == "binary" && !cache().find("new");
    }});
    EXPECT_EQ(entries().size(), 1);
  }
}

TEST_F(Disk, WhatOthersCanWriteIsNotUsed) {
  const fs::path file = add(cache(), "source", "binary");
  for (const fs::perms others : {fs::perms::group_write, fs::perms::others_write}) {
    for (const fs::path& path : {file, folder()}) {
      fs::permissions(path, others, fs::perm_options::add);
      EXPECT_EQ(cache().find("source"), nullopt);
      if (path == folder()) cache().store("another", "binary");
      fs::permissions(path, others, fs::perm_options::remove);
      EXPECT_EQ(cache().find("source"), "binary");
    }
  }
  EXPECT_EQ(entries().size(), 1);
}

TEST_F(Disk, WhatAnotherUserOwnsIsNotUsed) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give a file away";
  for (const fs::path& path : {add(cache(), "source", "binary"), folder()}) {
    ASSERT_EQ(chown(path.c_str(), kNobody, 0), 0);
    EXPECT_EQ(cache().find("source"), nullopt);
    ASSERT_EQ(chown(path.c_str(), 0, 0), 0);
    EXPECT_EQ(cache().find("source"), "binary");
  }
}

TEST_F(Disk, APlaceThatAllShareServesUnderAnyUmask) {
  fs::permissions(place(), fs::perms::all | fs::perms::sticky_bit);
  const mode_t before = umask(0);
  cache().store("source", "binary");
  umask(before);
  EXPECT_EQ(cache().find("source"), "binary");
}

TEST_F(Disk, TheEnvironmentNamesThePlace) {
  const auto stores_in = [&](const fs::path& expected) {
    cache().store("source", "binary");
    const bool found = fs::exists(expected / own_name() / "tally");
    fs::remove_all(expected);
    return found;
  };
  set("HOME", (place() / "home").c_str());
  set("XDG_CACHE_HOME", (place() / "xdg").c_str());
  set("LANEWISE_CACHE", (place() / "a/b").c_str());
  EXPECT_TRUE(stores_in(place() / "a/b"));
  set("LANEWISE_CACHE", nullptr);
  EXPECT_TRUE(stores_in(place() / "xdg"));
  set("XDG_CACHE_HOME", "relative");
  EXPECT_TRUE(stores_in(place() / "home/.cache"));

  set("LANEWISE_CACHE", "off");
  cache().store("source", "binary");
  EXPECT_EQ(cache().find("source"), nullopt);
  set("LANEWISE_CACHE", "");
  set("HOME", nullptr);
  cache().store("source", "binary");
  EXPECT_EQ(cache().find("source"), nullopt);
}

TEST_F(Disk, TheEntriesThatWereUsedLongestAgoGo) {
  const DiskCache small = cache(16 * kPage);
  const std::string binary(kPage - 100, 'b');
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(100);
  for (int k = 0; k < 16; ++k) {
    fs::last_write_time(add(small, std::to_string(k), binary), long_ago + std::chrono::hours(k));
  }
  write(folder() / "notes", "not ours");
  fs::last_write_time(folder() / "notes", long_ago);
  ASSERT_TRUE(small.find("1"));
  small.store("16", binary);

  std::vector<int> gone;
  for (int k = 0; k <= 16; ++k) {
    if (!small.find(std::to_string(k))) gone.push_back(k);
  }
  EXPECT_EQ(gone, (std::vector{0, 2, 3, 4}));
  EXPECT_EQ(read(folder() / "notes"), "not ours");
}

TEST_F(Disk, TheLimitHolds) {
  const DiskCache small = cache(64 * kPage);
  size_t most = 0;
  for (size_t k = 0; k < 200; ++k) {
    small.store(std::to_string(k), std::string(k * 7919 % (20 * kPage), 'b'));
    most = std::max(most, bytes_held());
  }
  EXPECT_LE(most, 64 * kPage);
  EXPECT_GT(most, 48 * kPage);
}

TEST_F(Disk, TheFolderIsReadOnlyIfTheTallyAsks) {
  cache().store("first", "binary");
  const fs::path abandoned = folder() / "kernel-1.draft";
  write(abandoned, std::string(2 << 20, 'b'));
  fs::last_write_time(abandoned, fs::file_time_type::clock::now() - std::chrono::hours(1));
  cache().store("second", "binary");
  EXPECT_TRUE(fs::exists(abandoned));
  fs::remove(folder() / "tally");
  cache().store("third", "binary");
  EXPECT_FALSE(fs::exists(abandoned));
  EXPECT_EQ(entries().size(), 3);
}

/// Stores and reads the same 20 entries as the other writers do.
bool is_always_whole(const DiskCache& shared, bool evicts) {
  for (size_t k = 0; k < 100; ++k) {
    const std::string input = std::to_string(k % 20);
    const std::string binary(10 * kPage, static_cast<char>(k % 20));
    shared.store(input, binary);
    const std::optional<std::string> found = shared.find(input);
    if (found ? *found != binary : !evicts) return false;
  }
  return true;
}

TEST_F(Disk, ProcessesWriteAtOnce) {
  in_processes({8, [] { return is_always_whole(cache(1 << 30), false); }});
  EXPECT_EQ(entries().size(), 20);
}

TEST_F(Disk, ThreadsWriteAndEvictAtOnce) {
  const DiskCache small = cache(100 * kPage);
  std::vector<std::thread> threads(4);
  for (std::thread& each : threads)
    each = std::thread([&] { EXPECT_TRUE(is_always_whole(small, true)); });
  for (std::thread& each : threads) each.join();
  // What is written during an eviction may be counted only by the next.
  for (int k = 0; k < 10; ++k) small.store(std::to_string(k), std::string(10 * kPage, 'b'));
  EXPECT_LE(bytes_held(), 100 * kPage);
}

}  // namespace
