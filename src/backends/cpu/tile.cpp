#include "backends/cpu/tile.h"

#include "core/nibbles.h"

namespace lanewise::cpu {

TileOperand::TileOperand(const Program& program, const uint64_t* item, int operand,
                         const Tile& tile)
    : address_(item[Program::field_word(operand)]),
      bytes_(program.operands[operand].bytes()),
      is_nibble_(program.operands[operand].is_nibble()),
      rows_(tile.rows) {
  const Extents extents = program.operands[operand].extents;
  const auto* const words = reinterpret_cast<const int64_t*>(item);
  const int64_t* const strides = words + program.stride_word(operand, 0);
  const int square_dimension = program.walk.units.square_dimension;
  width_ = extents.width;
  height_ = square_dimension == 1 ? extents.height : 0;
  values_ = tile.values(extents.width);
  stride_ = strides[0];
  row_stride_ = strides[1];
  size_ = words[program.size_word(1)];

  offset_ = (tile.x >> extents.width) * stride_;
  int64_t rest = tile.plane * words[program.cut_word(Program::Cut::Height)] + tile.y;
  for (int d = 1; d < program.walk.rank; ++d) {
    const int64_t size = words[program.size_word(d)];
    const int64_t coordinate = rest < size ? rest : rest % size;
    rest = rest < size ? 0 : rest / size;
    offset_ += (coordinate >> (d == square_dimension ? extents.height : 0)) * strides[d];
    if (d == 1) y_ = coordinate;
  }
}

// In the buffer each has a byte. A tile of a stored tensor starts at an even column, and ends at
// one or with the row.
template <bool kToTensor>
void TileOperand::transfer_nibbles(uint8_t* buffer) const {
  auto* const tensor = reinterpret_cast<uint8_t*>(pointer(address_));
  const bool is_one_run = height_ == 0 && stride_ == 1 && row_stride_ == values_;
  const int64_t count = is_one_run ? rows_ * values_ : values_;
  for (int64_t row = 0; row < (is_one_run ? 1 : rows_); ++row, buffer += count) {
    const int64_t first = row_offset(row);
    if (kToTensor) {
      pack_nibbles(buffer, tensor + first / 2, count);
    } else if (stride_ == 1 && first % 2 == 0) {
      unpack_nibbles(tensor + first / 2, buffer, count);
    } else {
      for (int64_t i = 0, at = first; i < count; ++i, at += stride_)
        buffer[i] = tensor[at >> 1] >> (at & 1) * 4 & 15;
    }
  }
}

template <bool kToTensor>
void TileOperand::transfer(std::byte* buffer, int64_t first_row) const {
  if (is_nibble_) return transfer_nibbles<kToTensor>(reinterpret_cast<uint8_t*>(buffer));
  with_size(bytes_, [&]<class T>(T) {
    auto* const values = reinterpret_cast<T*>(buffer);
    const auto at = [&](int64_t row) { return pointer(address_ + row_offset(row) * sizeof(T)); };
    if (height_ == 0)
      return copy_rows<kToTensor>(values, at(0), stride_, values_, row_stride_, rows_);
    for (int64_t row = first_row; row < rows_; ++row) {
      copy_run<kToTensor>(values + row * values_, at(row), stride_, values_);
    }
  });
}

void TileOperand::load(std::byte* buffer) const {
  if (values_ > 0) transfer<false>(buffer, 0);
}

void TileOperand::store(std::byte* buffer) const {
  if (values_ == 0) return;
  if (height_ == 0) return transfer<true>(buffer, 0);
  const int64_t end = y_ + rows_;
  if (end == size_ || end % (int64_t{1} << height_) == 0) transfer<true>(buffer, rows_ - 1);
}

void TileOperand::prefetch_beside() const {
  if (stride_ != 1 || width_ != 0 || is_nibble_) return;
  for (int64_t row = 0; row < rows_; ++row) {
    const uint64_t first = address_ + (row_offset(row) + values_) * bytes_;
    for (int64_t at = 0; at < values_ * bytes_; at += kLine)
      __builtin_prefetch(pointer(first + at), 0, 2);
  }
}

void TileOperand::write_offsets(uint64_t* buffer) const {
  // Copies, since the buffer could be the members themselves, which keeps the loop from SIMD.
  const int64_t count = values_;
  const int64_t stride = stride_;
  for (int64_t row = 0; row < rows_; ++row) {
    uint64_t offset = address_ + row_offset(row);
    for (int64_t i = 0; i < count; ++i, offset += stride) *buffer++ = offset;
  }
}

void spread(const std::byte* values, int from, std::byte* buffer, int to, int bytes,
            const Tile& tile) {
  const int64_t count = tile.values(to);
  const int64_t given = tile.values(from);
  const int64_t each = given == 1 ? count : int64_t{1} << (from - to);
  with_size(bytes, [&]<class T>(T) {
    // Whole lines at a time. What goes too far is written over, or lies in the buffer's gap.
    constexpr int64_t kAtOnce = kLine / sizeof(T);
    const auto* in = reinterpret_cast<const T*>(values);
    for (int64_t row = 0; row < tile.rows; ++row) {
      T* const out = reinterpret_cast<T*>(buffer) + row * count;
      if (each == kPack && count == given * each) {  // the usual block, without the bookkeeping
        for (int64_t i = 0; i < given; ++i) std::fill_n(out + i * kPack, kPack, T{*in++});
        continue;
      }
      for (int64_t i = 0; i < given; ++i) {
        const T value = *in++;
        const int64_t end = std::min((i + 1) * each, count);
        for (int64_t at = i * each; at < end; at += kAtOnce) std::fill_n(out + at, kAtOnce, value);
      }
    }
  });
}

}  // namespace lanewise::cpu
