// A coded parameter is seen as a matrix: its first axis, by all the others in logical order.
#pragma once

#include <span>
#include <vector>

#include "lanewise/step.h"

namespace lanewise {

/// Makes a step's lists show each coded parameter of over two dimensions as a matrix, for as long
/// as it lives. A tensor whose strides allow no such view is refused when it is read.
class Matrices {
 public:
  /// `lists` have the parameters' shapes, and begin with them. `coded` alternates between codes and
  /// scales.
  Matrices(const Rule& rule, std::span<Argument> lists, std::span<Argument> coded);
  Matrices(const Matrices&) = delete;
  Matrices& operator=(const Matrices&) = delete;

  bool has_any() const { return !shapes_.empty(); }

 private:
  struct List {
    Tensors tensors;
    const std::vector<Shape>* shapes;
  };

  static View fetch(const void* list, size_t index);
  void find_shapes(const Tensors& params, std::span<const Argument> coded);

  /// By parameter: its shape if it is to be seen as a matrix, and otherwise none.
  std::vector<Shape> shapes_;
  std::vector<List> lists_;
};

/// For a rule that works along an axis, which would then be another.
[[noreturn]] void refuse_flattening(const Rule& rule);

}  // namespace lanewise
