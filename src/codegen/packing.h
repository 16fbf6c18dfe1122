// Prints how a vector's results join the words that are stored.
#pragma once

#include <string>

#include "codegen/addressing.h"
#include "codegen/statements.h"

namespace lanewise {

/// Results are shifted into place one by one, unless the dialect can take their last step for a
/// whole word at once, as with an instruction that rounds two floats to bfloat16.
class Packing {
 public:
  /// `words` names the vector's array.
  Packing(const Program& program, Id store, const Dialect& dialect, std::string words);

  /// Before, within and after the loop over `j`.
  void begin(Writer& out) const;
  void put(const Statements& code, Writer& out) const;
  void end(Statements& code, Writer& out) const;

 private:
  Packed packed_;
  std::string words_;
  /// What is stored; or with a helper, what that takes.
  Id value_;
  Helper helper_;
  /// The array in which the helper's operands wait, and their type.
  std::string pending_;
  DType type_{};
  /// If this is false, the whole vector is zero.
  Id guard_ = kNone;
};

}  // namespace lanewise
