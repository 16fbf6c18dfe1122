// Metal source, compiled by Clang and run on the CPU.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "object.h"

namespace stand_in {

/// Something that a GPU would not survive. The first one is kept until it is taken.
void fault(const char* cause);
std::string take_fault();

/// The host's address for an access by a kernel.
Word translate(Word gpu_address, Word bytes);

class Kernel {
 public:
  using Bindings = std::array<Word, 2>;

  /// Throws a runtime_error with the compiler's messages.
  explicit Kernel(std::string source);

  bool is_named(const std::string& name) const;
  /// Subnormals are flushed, as Metal may do.
  void run(const Bindings& bindings, uint32_t threadgroups, uint32_t threads);

 private:
  void load(const std::string& optimization);

  std::string source_;
  void (*thread_)(const Word* bindings, uint32_t threadgroup, uint32_t thread) = nullptr;
  uint64_t threadgroups_run_ = 0;
};

}  // namespace stand_in
