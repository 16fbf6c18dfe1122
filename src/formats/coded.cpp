#include "formats/coded.h"

#include <bit>

namespace lanewise {
namespace {

constexpr int kMantissaBits = 23;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kSignBit = 0x80000000;
constexpr int kNotFinite = 255;

Value bits_of(Value x) { return bitcast(x, DType::UInt32); }

/// From its biased exponent. 255 gives infinity, which turns a block's zeros into NaN.
Value power_of_two(Value exponent) {
  return bitcast(cast(exponent, DType::UInt32) << kMantissaBits, DType::Float32);
}

Value scale_byte(const Stored& of) {
  for (const Value& bytes : {of.own, of.companion}) {
    if (!bytes.present() || bytes.dtype() != DType::UInt8) refuse_dtype(bytes, "must be uint8");
  }
  return per_block(of.companion, Group::block(kCodedBlock));
}

/// The magnitudes of a block, as floats with 4 bits of exponent, a bias of 7, and subnormals.
struct Block {
  /// The scale's byte, if the block is finite.
  Value byte;
  Value is_finite;

  /// `largest` is the largest code's value, which lies in [256, 512).
  Block(Value magnitude, float largest) {
    const Value top = bits_of(amax(magnitude, Group::block(kCodedBlock)));
    // A mantissa above that of `largest` carries into the exponent.
    const uint32_t room = std::bit_cast<uint32_t>(512.0F) - std::bit_cast<uint32_t>(largest) - 1;
    byte = max((top + room) >> kMantissaBits, 8 + kSmallestScale) - 8;
    is_finite = top < kInfinityBits;
  }

  /// The bits of a float32 whose mantissa begins with the code's, and whose exponent is the code's
  /// plus `base`. No float32 on the way need be subnormal, which some processors make slow.
  Value align(Value magnitude, int base) const {
    const Value half = magnitude * power_of_two(base + 133 - byte);
    // Normal codes are twice that. Subnormal ones get a leading 1, which lines up their digits.
    const uint32_t leading_one = base << kMantissaBits;
    return bits_of(half + bitcast(max(bits_of(half), leading_one), DType::Float32));
  }

  /// The code is the top byte of `word`, which a GPU packs with no shift of its own.
  void store(const Stored& to, Value word) const {
    assign(to.own, cast(where(is_finite, word, 0) >> 24, DType::UInt8));
    assign(scale_byte(to), cast(where(is_finite, byte, kNotFinite), DType::UInt8));
  }
};

Value read_signed(const Stored& from) {
  const Value scale = power_of_two(scale_byte(from));
  return cast(bitcast(from.own, DType::Float8E4M3FN), DType::Float32) * scale;
}

void write_signed(const Stored& to, Value value, const Noise& noise) {
  value = cast(value, DType::Float32);
  const Block block(abs(value), 448);
  // The one base for which every scale of a finite float32 has a normal inverse.
  constexpr uint32_t kBase = 120;
  const Value rounded = block.align(abs(value), kBase) + (noise() >> 12);
  block.store(to, (rounded * 16 - (kBase << 27)) | (bits_of(value) & kSignBit));
}

Value read_root(const Stored& from) {
  const Value scale = power_of_two(scale_byte(from));
  // As the middle of a float16, whose bias is 8 more, it takes a conversion that hardware has.
  const Value half =
      bitcast(cast(cast(from.own, DType::UInt32) << 6, DType::UInt16), DType::Float16);
  const Value root = cast(half, DType::Float32) * (scale * 256);
  return root * root;
}

void write_root(const Stored& to, Value value, const Noise& noise) {
  const Value root = abs(sqrt(cast(value, DType::Float32)));
  const Block block(root, 496);
  // A multiple of 16, so that the byte leaves it out.
  constexpr int kBase = 112;
  const Value rounded = block.align(root, kBase) + (noise() >> 13);
  // The bits of any positive root are over those of the first code.
  block.store(to, max(rounded * 32, min(bits_of(root), 1U << 24)));
}

CodedStorage with_kernels(Storage storage) {
  const auto encode = [storage](Value x, Value codes, Value scales) {
    storage.write({codes, scales}, x, [] { return cast(Value(1U << 31), DType::UInt32); });
  };
  const auto decode = [storage](Value x, Value codes, Value scales) {
    assign(x, storage.read({codes, scales}));
  };
  return {storage, kernel("encode", {"values", "codes", "scales"}, encode),
          kernel("decode", {"values", "codes", "scales"}, decode)};
}

}  // namespace

const CodedStorage& signed_codes() {
  static const CodedStorage storage = with_kernels({read_signed, write_signed});
  return storage;
}

const CodedStorage& root_codes() {
  static const CodedStorage storage = with_kernels({read_root, write_root});
  return storage;
}

}  // namespace lanewise
