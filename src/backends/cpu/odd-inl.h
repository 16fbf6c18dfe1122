// Rounding to odd, by which a wide value goes through float32 and is still rounded only once.
// Included inside a namespace, once for each value type, after <limits>.

/// Drops low bits, and sets the next one if any was set. Rounding that again, by two bits or more,
/// is the same as rounding once.
template <template <class> class V, class Word>
V<Word> rounded_to_odd(V<Word> bits, int dropped) {
  const Word low = (Word{1} << dropped) - 1;
  return (bits | ((bits & low) + low)) & ~low;
}

/// An integer that the float of its own width holds exactly.
template <class Float, template <class> class V, class Word>
V<Word> odd_integer(V<Word> bits, bool is_signed) {
  constexpr int kDigits = std::numeric_limits<Float>::digits;
  constexpr Word kExact = Word{1} << (kDigits - 1);
  const auto is_exact = (is_signed ? bits + kExact : bits) < 2 * kExact;
  return select(is_exact, bits, rounded_to_odd(bits, 8 * sizeof(Word) - kDigits));
}

/// Keeps 14 bits of a float64, so that float32 is exact even among bfloat16's subnormals.
template <template <class> class V>
V<uint64_t> odd_float64(V<uint64_t> bits) {
  return rounded_to_odd(bits, 39);
}
