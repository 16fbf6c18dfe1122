// The trees and the column sums of reductions.
#include "backends/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/folds.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lanewise::cpu::HWY_NAMESPACE {
namespace {

// clang-format off
#include "backends/cpu/simd-inl.h"
#include "backends/cpu/primitive-inl.h"
// clang-format on

template <Op kOp, class T>
struct Reducer {
#if HWY_TARGET != HWY_SCALAR
  static constexpr size_t kLanes = Simd<T>::kLanes;

  static HWY_INLINE Simd<T> pair_up(Simd<T> low, Simd<T> high) {
    const hn::ScalableTag<T> tag;
    return Primitive<kOp>::apply(Simd<T>(hn::ConcatEven(tag, high.raw, low.raw)),
                                 Simd<T>(hn::ConcatOdd(tag, high.raw, low.raw)));
  }

  /// Goes up `kLevels` levels of the tree, from that many doublings of a vector to one.
  template <int kLevels>
  static HWY_INLINE Simd<T> climb(const T* terms) {
    if constexpr (kLevels == 0) {
      return load(terms);
    } else {
      return pair_up(climb<kLevels - 1>(terms),
                     climb<kLevels - 1>(terms + (kLanes << (kLevels - 1))));
    }
  }
#endif

  template <int kLevels>
  static HWY_INLINE T climb_one(const T* terms) {
    if constexpr (kLevels == 0) {
      return *terms;
    } else {
      return Primitive<kOp>::apply(climb_one<kLevels - 1>(terms),
                                   climb_one<kLevels - 1>(terms + (1 << (kLevels - 1))));
    }
  }

  /// Makes `count` values of 2^kLevels neighbours each.
  template <int kLevels>
  static void shrink(const T* terms, T* values, size_t count) {
    size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    for (; i + kLanes <= count; i += kLanes)
      store(climb<kLevels>(terms + (i << kLevels)), values + i);
#endif
    for (; i < count; ++i) values[i] = climb_one<kLevels>(terms + (i << kLevels));
  }

  /// A last term without a neighbour goes up as it is, or with a zero for one.
  static T fold_row(const T* terms, T* work, size_t count) {
#if HWY_TARGET == HWY_SCALAR
    for (; count > 1; count = (count + 1) / 2, terms = work) {
      shrink<1>(terms, work, count / 2);
      if (count % 2 != 0) work[count / 2] = terms[count - 1];
    }
    return count == 0 ? T{} : *terms;
#else
    const hn::ScalableTag<T> tag;
    const auto padded = [&](size_t i) HWY_ATTR -> Simd<T> {
      if (i >= count) return T{};
      return hn::IfThenElseZero(hn::FirstN(tag, std::min(count - i, kLanes)), load(terms + i).raw);
    };
    for (; count > kLanes; count = (count + 1) / 2, terms = work) {
      for (size_t i = 0; i < count; i += 2 * kLanes)
        store(pair_up(padded(i), padded(i + kLanes)), work + i / 2);
    }
    Simd<T> last = padded(0);
    for (; count > 1; count = (count + 1) / 2) last = pair_up(last, T{});
    return hn::GetLane(last.raw);
#endif
  }

  static void fold(const void* first, void* values, void* room, size_t rows, size_t count) {
    const auto* terms = static_cast<const T*>(first);
    auto* const work = static_cast<T*>(room);
#if HWY_TARGET != HWY_SCALAR
    // A maximum is the same in any order, so long rows first shrink to one vector without shuffles.
    if (kOp == Op::Max && count > kLanes && count % kLanes == 0) {
      for (size_t row = 0; row < rows; ++row, terms += count) {
        Simd<T> largest = climb<0>(terms);
        for (size_t i = kLanes; i < count; i += kLanes)
          largest = Primitive<kOp>::apply(largest, climb<0>(terms + i));
        store(largest, work + row * kLanes);
      }
      terms = work;
      count = kLanes;
    }
#endif
    // While no pair spans two rows, all the rows go up together.
    for (; count > 0 && count % 2 == 0; terms = work) {
      if (count % 8 == 0 && rows * count >= 128) {
        shrink<3>(terms, work, rows * (count /= 8));
      } else if (rows > 1) {
        shrink<1>(terms, work, rows * (count /= 2));
      } else {
        break;
      }
    }
    for (size_t row = 0; row < rows; ++row) {
      static_cast<T*>(values)[row] =
          count == 1 ? terms[row] : fold_row(terms + row * count, work + row * count, count);
    }
  }

  static void accumulate(const void* first, void* into, size_t rows, size_t count) {
    const T* HWY_RESTRICT terms = static_cast<const T*>(first);
    T* HWY_RESTRICT const sums = static_cast<T*>(into);
    for (; rows > 0; --rows, terms += count) {
      for (size_t i = 0; i < count; ++i) sums[i] = Primitive<kOp>::apply(sums[i], terms[i]);
    }
  }
};

template <class Visitor>
auto with_reducer(Op op, DType type, Visitor visit) {
  const bool wide = size_of(type) == 8;
  if (op != Op::Sum)
    return wide ? visit(Reducer<Op::Max, uint64_t>()) : visit(Reducer<Op::Max, uint32_t>());
  if (!is_float(type)) return visit(Reducer<Op::Add, uint64_t>());
  return wide ? visit(Reducer<Op::Add, double>()) : visit(Reducer<Op::Add, float>());
}

}  // namespace

Fold find_fold(Op op, DType type) {
  return with_reducer(op, type, []<class R>(R) -> Fold { return R::fold; });
}

Accumulate find_accumulate(Op op, DType type) {
  return with_reducer(op, type, []<class R>(R) -> Accumulate { return R::accumulate; });
}

}  // namespace lanewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanewise::cpu {

Fold fold_for(Target target, Op op, DType type) {
  return LANEWISE_ON_TARGET(target, find_fold)(op, type);
}

Accumulate accumulate_for(Target target, Op op, DType type) {
  return LANEWISE_ON_TARGET(target, find_accumulate)(op, type);
}

}  // namespace lanewise::cpu
#endif
