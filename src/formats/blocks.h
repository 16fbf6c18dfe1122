// What the files of the block formats share, and what the Python module needs of them.
#pragma once

#include <string>

#include "core/text.h"
#include "lanewise/blocks.h"
#include "lanewise/quantized.h"

namespace lanewise::blocks {

/// A row of the table of formats.
struct Facts {
  enum class Scaling : uint8_t {
    PowerOfTwo,  // MX
    TwoLevels,   // an 8-bit float for each block, and a float32 for the tensor
    Float32,
  };

  std::string_view name;
  Scaling scaling;
  DType code;
  DType scale;
  /// The largest code.
  float largest;
  /// The length of a run. Only with float32 scales may the caller choose another block.
  int run;

  bool has_tensor_scale() const { return scaling == Scaling::TwoLevels; }
};

inline constexpr std::string_view kPlain = "plain";
inline constexpr std::string_view kSwizzled = "swizzled";
inline constexpr std::string_view kColumnMajor = "column_major";

/// The format with its block filled in, and with strings that last. Errors open with `operation`.
BlockFormat checked(const BlockFormat& format, std::string_view operation);

// All of the rest takes checked formats.

const Facts& facts_of(const BlockFormat& format);
inline Group block_of(const BlockFormat& format) { return format.block.value_or(kRow); }
/// Such as "fp8 by (128, 128) with column_major scales": all that decoding depends on.
std::string describe(const BlockFormat& format);

inline BlockFormat with_layout(BlockFormat format, std::string_view layout) {
  format.scale_layout = layout;
  return format;
}

// scale_layouts.cpp

/// The shape of the scales of codes of this shape.
Shape scales_shape(const Shape& codes, const BlockFormat& format);

/// Uninitialized memory from the options' host.
Tensor allocate(const Shape& shape, const Shape& strides, DType dtype, Device device,
                const Options& options);
/// Row-major strides, with each row as long as a multiple of `multiple`.
Shape padded_strides(const Shape& shape, int64_t multiple);
Tensor new_scales(const Tensor& codes, const BlockFormat& format, const Options& options);

/// Plain scales that stand in for swizzled ones, since a kernel reaches only what strides describe.
class Unswizzled {
 public:
  /// Makes room for the scales of each of `swizzled`, which must outlive this.
  Unswizzled(std::span<const Blocks> swizzled, const Options& options);

  /// The same codes, with the plain scales.
  const std::vector<Blocks>& blocks() const { return plain_; }
  void read() const;
  /// Before the plain scales are written.
  void clear_padding() const;
  void write() const;

 private:
  Options options_;
  std::vector<Blocks> plain_;
  std::vector<Tensor> padded_;
  /// Views of one shape, of the plain scales' memory and of the swizzled ones'.
  std::vector<Tensor> plain_tiles_;
  std::vector<Tensor> swizzled_tiles_;
};

/// The same codes with new scales in another layout. The given ones are not swizzled.
std::vector<Blocks> lay_out(std::span<const Blocks> list, std::string_view layout,
                            const Options& options);

// block_operands.cpp

/// Blocks for one of a kernel's tensor parameters.
struct Input {
  size_t slot;
  std::vector<Blocks> list;
  bool is_list;
};

/// Runs any kernel with the inputs dequantized on load, in place of those `arguments`. In its plan
/// the kernel's scalars come a place later for each input. `first` serves the launches before it.
Results run(const Kernel& kernel, std::span<const Input> inputs, std::vector<Operand> arguments,
            std::span<const Operand> out, const Options& options, Host* first);

Results dequantize(Input x, const Options& options);

/// One of the tensors of each entry, for a call.
template <const Tensor& (Blocks::*Part)() const>
Tensors each(std::span<const Blocks> list, bool is_list = true) {
  const auto fetch = [](const void* first, size_t index) {
    return (static_cast<const Blocks*>(first)[index].*Part)().view();
  };
  return {list.data(), fetch, list.size(), is_list};
}

/// "x[3]", or "x".
inline std::string label(std::string_view name, bool is_list, size_t index) {
  return is_list ? text(name, "[", index, "]") : text(name);
}

/// A tensor of the view's memory, which it does not keep alive.
Tensor borrowed(const View& view);

}  // namespace lanewise::blocks
