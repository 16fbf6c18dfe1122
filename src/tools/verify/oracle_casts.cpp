// The oracle's entry points for casts and bit moves.
#include <stdexcept>

#include "core/enums.h"
#include "tools/verify/number.h"

namespace lanewise::verify {

void check(const Cast& cast) {
  check_enum(cast.from, kDTypeCount, "cast: from");
  check_enum(cast.to, kDTypeCount, "cast: to");
  check_enum(cast.rounding, kRoundingCount, "cast: rounding");
}

std::string name(const Cast& cast) {
  check(cast);
  std::string text = "cast";
  for (std::string_view part :
       {lanewise::name(cast.from), lanewise::name(cast.to), lanewise::name(cast.rounding)}) {
    text.append("/").append(part);
  }
  return cast.saturate ? text + "/saturate" : text;
}

namespace oracle {

uint32_t noise(uint64_t seed, uint32_t tensor_index, uint64_t element_index) {
  return noise_word(seed, tensor_index, element_index);
}

Bits cast(const Cast& cast, Bits input, uint32_t noise) {
  check(cast);
  const Format& from = format_of(cast.from);
  return convert(from, format_of(cast.to), cast.rounding, cast.saturate, input & from.mask, noise);
}

void cast_array(const Cast& cast, const void* inputs, void* results, size_t count, uint64_t seed,
                uint32_t tensor_index) {
  for (size_t i = 0; i < count; ++i) {
    const Bits input = load(inputs, cast.from, i);
    store(results, cast.to, i, oracle::cast(cast, input, noise(seed, tensor_index, i)));
  }
}

Element bitcast(Element input, DType to) {
  if (format_of(input.type).mask != format_of(to).mask) {
    throw std::invalid_argument("bitcast: " + std::string(lanewise::name(input.type)) + " and " +
                                std::string(lanewise::name(to)) + " differ in size");
  }
  return {to, input.bits};
}

Bits join_words(Words words) { return Bits{words.high} << 32 | words.low; }

Words split_words(Bits float64) { return {uint32_t(float64 >> 32), uint32_t(float64)}; }

}  // namespace oracle
}  // namespace lanewise::verify
