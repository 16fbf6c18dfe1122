// For the back ends that compile a printed source: their kernels, and where a call's tables lie.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "codegen/dialect.h"
#include "core/backend.h"

namespace lanewise {

struct Printed : Executable {
  Source source;
};

inline const Source& source_of(const Launch& launch) {
  return static_cast<const Printed*>(launch.executable)->source;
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
    if (known != by_source_.end()) return known->second;
    lock.unlock();

    auto kernel = std::make_shared<Compiled>();
    kernel->code = build(source.text);
    kernel->chunk = source.chunk;
    kernel->source = std::move(source);
    lock.lock();
    return by_source_.try_emplace(kernel->source.text, kernel).first->second;
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    by_source_.clear();
  }

 private:
  struct Compiled : Printed {
    Code code{};
  };

  std::mutex mutex_;
  std::map<std::string_view, std::shared_ptr<const Compiled>> by_source_;
};

/// Zero for a table that travels in the kernel's arguments.
inline size_t uploaded_bytes(const Launch& launch) {
  return source_of(launch).inline_table ? 0 : launch.table.size_bytes();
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
