// Prints how a flat program's workgroup moves elements between memory and its threads.
#pragma once

#include <string>

#include "codegen/addressing.h"

namespace lanewise {

/// In one step a thread takes `vectors()` vectors of `Walk::vector` elements: `u` counts the
/// vectors and `j` the elements of one. All loads are issued before the first is used, and stay
/// packed in words until then.
class FlatMover {
 public:
  FlatMover(const Program& program, Writer& out);

  int vectors() const { return vectors_; }
  /// The elements that a workgroup takes in one step.
  int step() const;

  /// Once for a step, which starts at element `base` and has `left` elements.
  void load();

  /// Conditions and values, within the loops over `u` and `j`.
  std::string has_vector() const;
  std::string has_element() const;
  std::string loaded(int operand) const;

  /// Declares the words of each operand that is stored, as `words(operand)`.
  void begin_vector();
  static std::string words(int operand) { return text("out", operand); }
  void store_vector();

 private:
  Access access(int operand) const { return program_.walk.access[operand]; }
  int bytes(int operand) const { return program_.operands[operand].bytes(); }
  bool is_packed(int operand) const;
  Packed packed(int operand) const { return {program_, operand}; }
  std::string address(int operand, std::string_view u, std::string_view j) const;

  void place_patch();
  void place_vectors();
  void place_gathered(int operand);
  void load_vectors(int operand);
  void load_elements(int operand);

  const Program& program_;
  Writer& out_;
  std::vector<int> loads_;
  std::vector<int> stores_;
  std::string_view index_type_;
  int vectors_;
};

}  // namespace lanewise
