// Where the scales of blocks lie in memory. Their rows are all of the axes but the last.
#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "core/shape.h"
#include "formats/blocks.h"

namespace lanewise::blocks {
namespace {

// A swizzled tile has 4 columns of 128 rows, which lie as 32 sets of 4 rows that are 32 apart.
constexpr int64_t kTileColumns = 4;
constexpr int64_t kTileRows = 128;
constexpr int64_t kSets = 32;

int64_t round_up(int64_t count, int64_t multiple) { return pieces(count, multiple) * multiple; }

int64_t rows_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
}

Shape grid_of(Shape codes, const Group& block) {
  codes.back() = block == kRow ? 1 : pieces(codes.back(), block.width());
  if (block.height() != 0) codes.end()[-2] = pieces(codes.end()[-2], block.height());
  return codes;
}

/// The elements of a vector as unsigned integers, by tile, row and column. `strides` count its
/// elements. With `by_words`, the four bytes of a tile's row are one integer.
Tensor as_tiles(const Tensor& vector, Shape shape, Shape strides, bool by_words) {
  for (int64_t& stride : strides) stride = by_words ? stride / 4 : stride * vector.strides()[0];
  if (by_words) shape.back() = 1;
  View view = vector.view();
  view.dtype = by_words || size_of(view.dtype) == 4 ? DType::UInt32 : DType::UInt8;
  view.rank = static_cast<int16_t>(shape.size());
  view.shape = shape.data();
  view.strides = strides.data();
  return borrowed(view);
}

void copy_each(Tensors from, Tensors to, Options options) {
  static const Kernel run = kernel("scale_layout", {"scales"}, [](Value x) { return x; });
  options.out = to;
  run({from}, options);
}

}  // namespace

Shape scales_shape(const Shape& codes, const BlockFormat& format) {
  Shape grid = grid_of(codes, block_of(format));
  if (format.scale_layout != kSwizzled) return grid;
  return {round_up(rows_of(grid), kTileRows) * round_up(grid.back(), kTileColumns)};
}

Tensor allocate(const Shape& shape, const Shape& strides, DType dtype, Device device,
                const Options& options) {
  const View wanted{nullptr, shape.data(), strides.data(), static_cast<int16_t>(shape.size()),
                    dtype,   true,         device};
  return options.host != nullptr ? options.host->allocate(wanted) : Host().allocate(wanted);
}

Shape padded_strides(const Shape& shape, int64_t multiple) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size() - 1; d > 0; --d) {
    const int64_t size = std::max<int64_t>(shape[d], 1);
    strides[d - 1] = d == shape.size() - 1 ? round_up(size, multiple) : strides[d] * size;
  }
  return strides;
}

Tensor new_scales(const Tensor& codes, const BlockFormat& format, const Options& options) {
  const Shape shape = scales_shape(codes.shape(), format);
  Shape strides = padded_strides(shape, 1);
  if (format.scale_layout == kColumnMajor) {
    for (int64_t& stride : strides) stride /= std::max<int64_t>(shape.back(), 1);
    strides.back() = std::max<int64_t>(rows_of(shape), 1);
  }
  return allocate(shape, strides, facts_of(format).scale, codes.device(), options);
}

Unswizzled::Unswizzled(std::span<const Blocks> swizzled, const Options& options)
    : options_(options) {
  for (const Blocks& each : swizzled) {
    const BlockFormat format = with_layout(each.format(), kPlain);
    const Tensor& scales = each.scales();
    const Tensor memory = allocate(scales.shape(), {1}, scales.dtype(), scales.device(), options);
    const Shape grid = scales_shape(each.codes().shape(), format);
    plain_.emplace_back(each.codes(), memory.as_strided(grid, padded_strides(grid, kTileColumns)),
                        format, each.tensor_scale());
    if (memory.size() != plain_.back().scales().size())
      padded_.push_back(as_tiles(memory, memory.shape(), {1}, false));

    const int64_t across = pieces(grid.back(), kTileColumns);
    const int64_t row = across * kTileColumns;
    const int64_t tile = kTileRows * kTileColumns;
    const Shape shape{pieces(rows_of(grid), kTileRows), across, kSets, kTileRows / kSets,
                      kTileColumns};
    const auto is_aligned = [](const Tensor& x) {
      return std::bit_cast<uintptr_t>(x.data()) % 4 == 0 && x.strides()[0] == 1;
    };
    const bool by_words = size_of(scales.dtype()) == 1 && is_aligned(scales) && is_aligned(memory);
    plain_tiles_.push_back(
        as_tiles(memory, shape, {kTileRows * row, kTileColumns, row, kSets * row, 1}, by_words));
    swizzled_tiles_.push_back(
        as_tiles(scales, shape, {across * tile, tile, tile / kSets, kTileColumns, 1}, by_words));
  }
}

void Unswizzled::read() const { copy_each(swizzled_tiles_, plain_tiles_, options_); }

void Unswizzled::clear_padding() const {
  static const Kernel clear = kernel("scale_layout", {"scales"}, [](Value x) { assign(x, 0); });
  if (!padded_.empty()) clear({padded_}, {.stream = options_.stream, .host = options_.host});
}

void Unswizzled::write() const { copy_each(plain_tiles_, swizzled_tiles_, options_); }

std::vector<Blocks> lay_out(std::span<const Blocks> list, std::string_view layout,
                            const Options& options) {
  std::vector<Blocks> made;
  for (const Blocks& from : list) {
    const BlockFormat format = with_layout(from.format(), layout);
    made.emplace_back(from.codes(), new_scales(from.codes(), format, options), format,
                      from.tensor_scale());
  }
  const auto scales = [](std::span<const Blocks> of) { return each<&Blocks::scales>(of); };
  if (layout == kSwizzled) {
    const Unswizzled staged(made, options);
    staged.clear_padding();
    copy_each(scales(list), scales(staged.blocks()), options);
    staged.write();
  } else {
    copy_each(scales(list), scales(made), options);
  }
  return made;
}

}  // namespace lanewise::blocks
