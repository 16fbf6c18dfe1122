// The hash behind stochastic rounding. Included inside a namespace, once for each value type.

/// Folds `word` into `hash` with MurmurHash3's 32-bit finalizer. `U` holds uint32_t.
template <class U>
U mix(U hash, U word) {
  // The finalizer maps 0 to 0; the golden ratio keeps a zero seed and index from giving no noise.
  U x = (hash + 0x9E3779B9u) ^ word;
  x = (x ^ (x >> 16u)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13u)) * 0xC2B2AE35u;
  return x ^ (x >> 16u);
}
