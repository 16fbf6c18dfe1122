#include "formats/storage.h"

#include <algorithm>
#include <array>

namespace lanewise {
namespace {

Value read_plain(const Stored& from) { return from.own; }

void write_plain(const Stored& to, Value value, const Noise& noise) {
  const DType dtype = to.own.dtype();
  const int computed_bytes = std::max(size_of(value.dtype()), 4);
  if (noise && is_float(dtype) && size_of(dtype) < computed_bytes) {
    value = cast(value, dtype, Rounding::Stochastic, false, noise());
  }
  assign(to.own, value);
}

// float16 has another exponent than float32, so its companion is the whole master.

/// Where the user has changed the parameter, the parameter wins.
Value read_whole(const Stored& from) {
  const Value param = cast(from.own, DType::Float32);
  return where(cast(from.companion, DType::Float16) == param, from.companion, param);
}

void write_whole(const Stored& to, Value value, const Noise& /*noise*/) {
  value = cast(value, DType::Float32);
  assign(to.own, value);
  assign(to.companion, value);
}

// bfloat16 is the high half of a float32, so its companion is only the low half.

Value read_halves(const Stored& from) {
  const Value param = cast(from.own, DType::Float32);
  // A stale remainder moves a number by under half a unit, but can turn 0 or infinity into NaN.
  const Value joined = bitcast(bitcast(param, DType::Int32) + from.companion, DType::Float32);
  return where(isnan(joined), param, joined);
}

void write_halves(const Stored& to, Value value, const Noise& /*noise*/) {
  value = cast(value, DType::Float32);
  // Ties go away from zero, so that the low half, read as signed, is the remainder. Some NaNs
  // would carry into the sign.
  const Value bits = where(isnan(value), 0x7FC00000, bitcast(value, DType::UInt32));
  assign(to.own, bitcast(cast((bits + 0x8000) >> 16, DType::UInt16), DType::BFloat16));
  assign(to.companion, cast(bits, DType::Int16));
}

constexpr Storage kPlain{read_plain, write_plain};

constexpr std::array<MasterStorage, kMasterStorages> kMasters{
    {{{read_whole, write_whole}, DType::Float16, "master", DType::Float32, true},
     {{read_halves, write_halves}, DType::BFloat16, "master_remainder", DType::Int16, false}}};

}  // namespace

const Storage& plain_storage() { return kPlain; }

std::span<const MasterStorage, kMasterStorages> master_storages() { return kMasters; }

}  // namespace lanewise
