// Block formats: narrow codes, with a scale for each run, square or row. docs/blocks.md has the
// rules.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "lanewise/kernel.h"

namespace lanewise {

/// For example {"mxfp4"}, {"fp8", kRow} or {.name = "mxfp8", .scale_layout = "swizzled"}.
struct BlockFormat {
  /// "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8", "fp8_e5m2" or "int8".
  std::string_view name;
  /// For the last three: a run, a rectangle or kRow. By default it is a run of 128.
  std::optional<Group> block{};
  /// How an MX scale is chosen: "floor" or "rceil". Decoding does not depend on it.
  std::string_view scale_rule = "floor";
  /// "plain", "swizzled" or "column_major". A kernel's values are always plain.
  std::string_view scale_layout = "plain";
};

/// Blocks inside a kernel. Only nvfp4 has a tensor scale.
struct BlockValues {
  Value codes;
  Value scales;
  Value tensor_scale{};
};

/// `rounding` is nearest-even or stochastic. Without a `tensor_scale`, nvfp4 finds its own, which
/// takes another pass. One that was given is, as a kernel's result, broadcast like any scalar.
BlockValues quantize_blocks(Value x, const BlockFormat& format,
                            Rounding rounding = Rounding::NearestEven, Value seed = 0,
                            Value tensor_scale = {});

/// Gives float32. The scales are a parameter of the kernel, or come from `quantize_blocks`.
Value dequantize(const BlockValues& blocks, const BlockFormat& format);

/// Codes and their scales. Copies share the elements.
class Blocks {
 public:
  /// Refuses dtypes, shapes and devices that do not fit the format. It reads no element.
  Blocks(Tensor codes, Tensor scales, const BlockFormat& format, Tensor tensor_scale = {});

  const Tensor& codes() const { return codes_; }
  const Tensor& scales() const { return scales_; }
  const Tensor& tensor_scale() const { return tensor_scale_; }
  /// With its block filled in.
  const BlockFormat& format() const { return format_; }

 private:
  Tensor codes_;
  Tensor scales_;
  Tensor tensor_scale_;
  BlockFormat format_;
};

struct BlockOptions {
  Rounding rounding = Rounding::NearestEven;
  Argument seed = 0;
  /// For nvfp4: a number or a one-element tensor, or one for each tensor.
  Argument tensor_scale{};
  /// A place for each tensor, instead of `Options::out`. New codes are row-major.
  std::span<const Blocks> out{};
};

Blocks quantize_blocks(const Tensor& x, const BlockFormat& format, const BlockOptions& own = {},
                       const Options& options = {});
std::vector<Blocks> quantize_blocks(Tensors x, const BlockFormat& format,
                                    const BlockOptions& own = {}, const Options& options = {});

/// Gives float32. A list has one format.
Results dequantize(const Blocks& x, const Options& options = {});
Results dequantize(std::span<const Blocks> x, const Options& options = {});

}  // namespace lanewise
