// The three classes of a 2-norm's squares; see SquareClasses. NaN is of the middle one.

template <template <class> class V, class T>
V<T> small_square(V<T> x) {
  constexpr SquareClasses kClasses = square_classes(sizeof(T));
  const V<T> scaled = select(abs(x) < T(kClasses.small_below), x, V<T>(0)) * T(kClasses.scale);
  return scaled * scaled;
}

template <template <class> class V, class T>
V<T> middle_square(V<T> x) {
  constexpr SquareClasses kClasses = square_classes(sizeof(T));
  const auto is_other = (abs(x) < T(kClasses.small_below)) | (abs(x) > T(kClasses.large_above));
  const V<T> kept = select(is_other, V<T>(0), x);
  return kept * kept;
}

template <template <class> class V, class T>
V<T> large_square(V<T> x) {
  constexpr SquareClasses kClasses = square_classes(sizeof(T));
  const V<T> scaled = select(abs(x) > T(kClasses.large_above), x, V<T>(0)) * T(1 / kClasses.scale);
  return scaled * scaled;
}
