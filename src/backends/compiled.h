// For the back ends that compile a printed source: their kernels, and where a call's tables lie.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "codegen/dialect.h"
#include "core/backend.h"

namespace lanewise {

struct Printed : Executable, std::enable_shared_from_this<Printed> {
  Source source;
};

inline const Source& source_of(const Launch& launch) {
  return static_cast<const Printed*>(launch.executable)->source;
}

/// Keeps a launch's kernel in its cache.
inline std::shared_ptr<const void> hold_kernel(const Launch& launch) {
  return static_cast<const Printed*>(launch.executable)->shared_from_this();
}

/// A device's kernels, by their source. `Code` is the driver's handle. Any thread may use it.
template <class Code>
class KernelCache {
 public:
  static const Code& code_of(const Launch& launch) {
    return static_cast<const Compiled*>(launch.executable)->code;
  }

  /// No lock is held during `build(text)`, so two threads may build one source. The first wins.
  template <class Build>
  std::shared_ptr<const Executable> find_or_build(Source source, const Build& build) {
    std::unique_lock lock(mutex_);
    const auto known = by_source_.find(source.text);
    if (known != by_source_.end()) return hand_out(known->second);
    lock.unlock();

    auto kernel = std::make_shared<Compiled>();
    kernel->code = build(source.text);
    kernel->chunk = source.chunk;
    kernel->source = std::move(source);
    lock.lock();
    return hand_out(by_source_.try_emplace(kernel->source.text, kernel).first->second);
  }

  /// Forgets the kernels that nobody holds, but for the `spare` that were last asked for, and gives
  /// their code. The device may still be running it.
  std::vector<Code> evict(size_t spare) {
    const std::scoped_lock lock(mutex_);
    std::vector<Compiled*> dead;
    for (const auto& [text, kernel] : by_source_) {
      if (kernel.use_count() == 1) dead.push_back(kernel.get());
    }
    std::ranges::sort(dead, std::greater(), &Compiled::asked_at);
    std::vector<Code> evicted;
    for (size_t k = spare; k < dead.size(); ++k) {
      evicted.push_back(std::move(dead[k]->code));
      by_source_.erase(by_source_.find(dead[k]->source.text));
    }
    return evicted;
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    by_source_.clear();
  }

 private:
  struct Compiled : Printed {
    Code code{};
    uint64_t asked_at = 0;
  };

  std::shared_ptr<const Executable> hand_out(const std::shared_ptr<Compiled>& kernel) {
    kernel->asked_at = ++requests_;
    return kernel;
  }

  std::mutex mutex_;
  std::map<std::string_view, std::shared_ptr<Compiled>> by_source_;
  uint64_t requests_ = 0;
};

/// Zero for a table that travels in the kernel's arguments.
inline size_t uploaded_bytes(const Launch& launch) {
  return source_of(launch).inline_table ? 0 : launch.table.size_bytes();
}

/// Puts the uploaded tables one after another.
inline void gather_tables(std::span<const Launch> launches, void* to) {
  auto* next = static_cast<std::byte*>(to);
  for (const Launch& launch : launches)
    next = std::ranges::copy(std::as_bytes(launch.table).first(uploaded_bytes(launch)), next).out;
}

/// A call's device memory: its scratch, and then the uploaded tables, one after another.
struct CallLayout {
  explicit CallLayout(const Work& work) : tables_at((work.scratch_bytes + 15) / 16 * 16) {
    for (const Launch& launch : work.launches) table_bytes += uploaded_bytes(launch);
  }

  size_t bytes() const { return tables_at + table_bytes; }

  size_t tables_at;
  size_t table_bytes = 0;
};

}  // namespace lanewise
