// How often a value is computed: once, for each tensor, for each row, for each element.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

#include "ir/window.h"

namespace lanewise {

/// The size of a group of elements along each logical axis. Axes count from the last, which is 0.
struct Extents {
  /// In place of a power of two: the whole axis, however long.
  static constexpr int kWhole = 63;
  /// The log2 of a block's longest side.
  static constexpr int kLargestBlock = 30;

  /// The log2 of the size along axis 0, and along axis 1.
  uint8_t width = 0;
  uint8_t height = 0;
  /// Bit d is set if the group takes the whole of axis d, for d of 2 or more.
  uint32_t outer = 0;

  static constexpr Extents row() { return {kWhole}; }

  /// The log2 of the size along any axis.
  constexpr int along(int axis) const {
    return axis == 0 ? width : axis == 1 ? height : (outer >> axis & 1) != 0 ? kWhole : 0;
  }
  /// How many groups lie along an axis of this size. The last one may be short.
  constexpr int64_t count_along(int axis, int64_t size) const {
    const int shift = along(axis);
    return shift == kWhole ? 1 : (size + (int64_t{1} << shift) - 1) >> shift;
  }
  /// The same, but also the whole of each axis whose bit is set.
  constexpr Extents with_whole(uint32_t axes) const {
    return {(axes & 1) != 0 ? uint8_t{kWhole} : width, (axes & 2) != 0 ? uint8_t{kWhole} : height,
            outer | (axes & ~3U)};
  }
  /// The axes but the last that it takes whole, as bits.
  constexpr uint32_t leading_axes() const { return outer | (height == kWhole ? 2U : 0U); }
  constexpr bool contains(Extents other) const {
    return width >= other.width && height >= other.height && (other.outer & ~outer) == 0;
  }

  auto operator<=>(const Extents&) const = default;
};

/// From the coarsest to the finest.
enum class Level : uint8_t {
  Constant,  // known while tracing
  Host,      // made of a call's numbers alone, and so computed on the host
  Call,      // on the device, once for the whole list
  Item,      // once for each tensor of the list
  Group,     // once for each row, block or column
  Entry,     // once for each of the 256 entries of a lookup table
  Element,
};

struct Scope {
  Level level = Level::Element;
  /// Whether the value differs between the tensors of a list. A list of numbers does at Host, and a
  /// column that is summed over a whole list does not at Group.
  bool per_item = true;
  /// Only at Group.
  Extents extents{};

  static constexpr Scope constant() { return {Level::Constant, false}; }
  static constexpr Scope host(bool per_item) { return {Level::Host, per_item}; }
  static constexpr Scope call() { return {Level::Call, false}; }
  static constexpr Scope item() { return {Level::Item}; }
  static constexpr Scope element() { return {}; }
  static constexpr Scope group(Extents extents, bool per_item = true) {
    return extents == Extents() && per_item ? element() : Scope{Level::Group, per_item, extents};
  }

  /// Whether it is the same throughout a tensor.
  constexpr bool is_scalar() const { return level <= Level::Item; }
  /// Whether it is the same throughout a row.
  constexpr bool spans_rows() const { return is_scalar() || extents.width == Extents::kWhole; }
  /// A group that runs down a leading axis, or through a list.
  constexpr bool is_column() const {
    return level == Level::Group && (extents.leading_axes() != 0 || !per_item);
  }
  /// A row or a block: a group that one workgroup can own.
  constexpr bool is_local() const { return level == Level::Group && !is_column(); }

  /// Whether each part of `other` lies within one part of this.
  constexpr bool contains(Scope other) const {
    if (per_item && !other.per_item) return false;
    return level == other.level ? extents.contains(other.extents) : level < other.level;
  }

  auto operator<=>(const Scope&) const = default;
};

/// What a result or a term of a sum has one element for: each part of a scope, in rows of a width.
struct Domain {
  Scope scope;
  int64_t width;

  constexpr Domain(Scope scope = {}, int64_t width = kAnyWidth)
      : scope(scope), width(scope.spans_rows() ? kAnyWidth : width) {}

  auto operator<=>(const Domain&) const = default;
};

/// The scope of a value that is made from two others.
constexpr Scope finer(Scope a, Scope b) {
  const bool per_item = a.per_item || b.per_item;
  if (a.level == Level::Group && b.level == Level::Group) {
    const Extents shared{std::min(a.extents.width, b.extents.width),
                         std::min(a.extents.height, b.extents.height),
                         a.extents.outer & b.extents.outer};
    return Scope::group(shared, per_item);
  }
  const Scope finest = a.level > b.level ? a : b;
  if (finest.level == Level::Call && per_item) return Scope::item();
  return {finest.level, per_item, finest.extents};
}

}  // namespace lanewise
