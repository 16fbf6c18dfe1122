// Prints how a workgroup moves elements between memory and its threads.
#pragma once

#include <string>

#include "codegen/writer.h"
#include "ir/program.h"

namespace lanewise {

/// In one pass a thread takes `runs()` runs of `Walk::vector` elements: `u` counts the runs and `j`
/// the elements of one. All loads are issued before the first is used, and stay packed in words
/// until then.
class Mover {
 public:
  Mover(const Program& program, Writer& out);

  int runs() const { return runs_; }
  /// The elements that a workgroup takes in one pass.
  int pass() const;

  /// Once for a chunk: the row's addresses and layout.
  void read_layout();
  /// Once for a pass, which starts at element `base` and has `left` elements.
  void load();

  /// Conditions and values, within the loops over `u` and `j`.
  std::string has_run() const;
  std::string has_element() const;
  std::string loaded(int operand) const;

  void begin_run();
  void put(int operand, const std::string& bits);
  void store_run();

 private:
  Access access(int operand) const { return program_.walk.access[operand]; }
  int bytes(int operand) const { return program_.operands[operand]; }
  bool is_packed(int operand) const;
  int words(int operand) const { return program_.walk.vector * bytes(operand) / 4; }
  std::string is_aligned(int operand) const;
  std::string address(int operand, std::string_view u, std::string_view j) const;
  std::string packed(std::string_view words, int operand, std::string_view j) const;
  void pack(std::string_view words, int operand, std::string_view j, const std::string& bits);

  void add_offsets(int first_dimension, const std::vector<int>& operands, std::string_view suffix);
  void place_tile();
  void place_runs();
  void place_gathered(int operand);
  void load_vectors(int operand);
  void load_elements(int operand);

  const Program& program_;
  Writer& out_;
  std::vector<int> loads_;
  std::vector<int> stores_;
  std::string_view index_type_;
  int runs_;
};

}  // namespace lanewise
