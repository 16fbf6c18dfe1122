// Indented lines of C.
#pragma once

#include <string>

#include "core/text.h"

namespace lanewise {

class Writer {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    code_.append(2 * depth_, ' ');
    code_ += text(parts..., "\n");
  }

  /// Opens a brace.
  template <class... Parts>
  void open(const Parts&... parts) {
    line(parts..., sizeof...(parts) == 0 ? "{" : " {");
    ++depth_;
  }

  void unrolled(std::string_view variable, int count) {
    open("UNROLL for (u32 ", variable, " = 0u; ", variable, " < ", count, "u; ++", variable, ")");
  }

  void otherwise() {
    --depth_;
    open("} else");
  }

  void close(int braces = 1) {
    for (; braces > 0; --braces) {
      --depth_;
      line("}");
    }
  }

  const std::string& code() const { return code_; }

 private:
  std::string code_;
  size_t depth_ = 1;
};

}  // namespace lanewise
