// lanewise.Blocks, and how a kernel takes and gives them.
#pragma once

#include <optional>
#include <vector>

#include "caller.h"
#include "formats/blocks.h"

namespace lanewise {

/// Whether it is a Blocks, or a list that starts with one.
bool has_blocks(nb::handle object);

/// For an object of which `has_blocks` holds. `kernel` and `slot` name it in errors.
blocks::Input lend_blocks(Caller& caller, nb::handle object, const Definition& kernel, size_t slot);

/// `lanewise.dequantize`, for such an object.
nb::object dequantize_blocks(nb::handle x, nb::handle out);

void bind_blocks(nb::module_& module);

/// The engine's results are tensors. This remembers which of them a body returned as Blocks.
class BlockResults {
 public:
  /// If the object is a Blocks of the current trace, appends its values to the body's results.
  bool take(nb::handle object, std::vector<Value>& results);

  bool empty() const { return entries_.empty(); }
  bool operator==(const BlockResults& other) const;

  /// Refuses places that could not be assembled, which would otherwise be written first.
  void check_places(std::span<const Operand> out, std::string_view kernel) const;

  /// What a call returns, given the tuple of its tensors or lists, and those that it made.
  nb::object assemble(nb::handle results, const Results& made) const;

 private:
  struct Entry {
    /// The place of the codes among the results.
    size_t first;
    BlockFormat format;
  };
  std::vector<Entry> entries_;
};

}  // namespace lanewise
