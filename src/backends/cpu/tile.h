// Some rows of a grouped item, and where an operand has its elements for them.
#pragma once

#include "backends/cpu/machine.h"

namespace lanewise::cpu {

/// A rectangle of one plane.
struct Tile {
  int64_t plane;
  int64_t y;
  int64_t rows;
  int64_t x;
  int64_t columns;

  /// How many values a row has, if 2^width elements share one. In a buffer the rows follow densely.
  int64_t values(int width) const {
    return Extents{static_cast<uint8_t>(width)}.count_along(0, columns);
  }
};

/// One operand over a tile whose rows lie within the second dimension.
class TileOperand {
 public:
  TileOperand(const Program& program, const uint64_t* item, int operand, const Tile& tile);

  /// Over a part of this tile. It is much cheaper than making one anew.
  TileOperand part(const Tile& whole, const Tile& tile) const {
    TileOperand moved = *this;
    moved.offset_ =
        row_offset(tile.y - whole.y) + ((tile.x >> width_) - (whole.x >> width_)) * stride_;
    moved.y_ += tile.y - whole.y;
    moved.rows_ = tile.rows;
    moved.values_ = tile.values(width_);
    return moved;
  }

  /// The tensor itself, if steps can use it as their buffer; or no data.
  Register direct() const {
    const int64_t gap = rows_ == 1 ? 0 : row_stride_ - values_;
    const bool has_rows = (stride_ == 1 || values_ == 1) && (rows_ == 1 || height_ == 0);
    // Steps take whole packs of aligned elements.
    const bool has_packs = (gap == 0 ? rows_ * values_ : values_) % kPack == 0;
    if (is_nibble_ || !has_rows || !has_packs || (address_ & (bytes_ - 1)) != 0) return {};
    return {pointer(address_ + offset_ * bytes_), kPack * bytes_, gap * bytes_};
  }
  void load(std::byte* buffer) const;
  /// Of a square's rows, only the last stores its value.
  void store(std::byte* buffer) const;
  /// For an operand without memory.
  void write_offsets(uint64_t* buffer) const;

  /// Asks the cache for as many elements again, further along each row.
  void prefetch_beside() const;

  /// The bytes from a row to the next.
  int64_t row_bytes() const { return row_stride_ * bytes_; }

 private:
  int64_t row_offset(int64_t row) const {
    return offset_ + (((y_ + row) >> height_) - (y_ >> height_)) * row_stride_;
  }
  template <bool kToTensor>
  void transfer(std::byte* buffer, int64_t first_row) const;
  template <bool kToTensor>
  void transfer_nibbles(uint8_t* buffer) const;

  uint64_t address_;
  int bytes_;
  bool is_nibble_;
  /// The log2 of the tile's columns, and of its rows, that share an element.
  int width_;
  int height_;
  int64_t rows_;
  int64_t values_;
  /// In elements: where the tile starts, and the strides of a row's values and of the rows.
  int64_t offset_ = 0;
  int64_t stride_;
  int64_t row_stride_;
  /// The first row's coordinate in the second dimension, and that dimension's size.
  int64_t y_ = 0;
  int64_t size_;
};

/// Repeats each of a tile's values, which 2^from elements share, for a finer width.
void spread(const std::byte* values, int from, std::byte* buffer, int to, int bytes,
            const Tile& tile);

}  // namespace lanewise::cpu
