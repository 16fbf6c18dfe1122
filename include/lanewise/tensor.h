// Tensors, and the borrowed forms in which a call takes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "lanewise/device.h"
#include "lanewise/dtype.h"

namespace lanewise {

inline constexpr int kMaxRank = 32;

using Shape = std::vector<int64_t>;

/// A tensor's description, borrowed for a moment. Strides count elements. The default is no tensor.
struct View {
  void* data = nullptr;
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;
  int16_t rank = -1;
  DType dtype = DType::Float32;
  bool writable = true;
  Device device;

  bool present() const { return rank >= 0; }
};

/// A view of the caller's memory, or memory of its own. Copies share the elements.
///
/// A float4_e2m1fn's shape and strides count elements too. The even elements of the last axis lie
/// in the low halves of bytes, so that axis has stride 1, and the others have even strides. A row
/// of odd length owns all of its last byte.
class Tensor {
 public:
  /// No tensor: a gap in an optional list.
  Tensor() = default;

  /// Without strides the layout is row-major. `owner` lives as long as any copy does.
  Tensor(void* data, DType dtype, Shape shape, Shape strides = {}, Device device = {},
         std::shared_ptr<void> owner = {});

  /// A view that no operation will write to.
  Tensor(const void* data, DType dtype, Shape shape, Shape strides = {}, Device device = {},
         std::shared_ptr<void> owner = {});

  /// Uninitialized memory. Strides, if given, must not be negative.
  static Tensor empty(Shape shape, DType dtype, Device device = {}, Shape strides = {});
  static Tensor zeros(Shape shape, DType dtype, Device device = {}, Shape strides = {});

  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  bool writable() const { return writable_; }
  const std::shared_ptr<void>& owner() const { return owner_; }
  int64_t size() const;

  /// Another view of the same memory, `offset` elements on. It must stay within that memory.
  Tensor as_strided(Shape shape, Shape strides, int64_t offset = 0) const;

  /// This tensor if it is on `device` already; otherwise a copy, made after the work on `stream`
  /// and complete on return. The copy keeps the order of memory, but not the gaps of a slice.
  Tensor to(Device device, Stream stream = {}) const;

  /// The same, into a tensor of this shape and dtype, with any strides and on any device. `stream`
  /// is of this tensor's device, or of out's if this is on the CPU.
  void copy_to(const Tensor& out, Stream stream = {}) const;

  View view() const {
    const auto rank = static_cast<int16_t>(present_ ? static_cast<int>(shape_.size()) : -1);
    return {data_, shape_.data(), strides_.data(), rank, dtype_, writable_, device_};
  }

 private:
  void* data_ = nullptr;
  Shape shape_;
  Shape strides_;
  std::shared_ptr<void> owner_;
  // The elements that views may reach, counted from data_.
  int64_t first_ = 0;
  int64_t end_ = 0;
  DType dtype_ = DType::Float32;
  Device device_;
  bool writable_ = true;
  bool present_ = false;
};

/// A tensor or a list of tensors, borrowed for one call. The default is neither.
class Tensors {
 public:
  /// Describes one tensor of a foreign list. The view need last only until the next fetch.
  using Fetch = View (*)(const void* list, size_t index);

  Tensors() = default;
  /// With `any_thread`, one of the library's threads may do the fetching.
  Tensors(const void* list, Fetch fetch, size_t size, bool is_list, bool any_thread = false)
      : list_(list), fetch_(fetch), size_(size), is_list_(is_list), any_thread_(any_thread) {}
  Tensors(const Tensor& tensor) : Tensors(&tensor, fetch_tensor, 1, false) { own_ = tensor_at; }
  Tensors(std::span<const Tensor> list)
      : Tensors(list.data(), fetch_tensor, list.size(), true, true) {
    own_ = tensor_at;
  }
  Tensors(const std::vector<Tensor>& list) : Tensors(std::span(list)) {}
  /// Unlike a Tensor, a View takes no allocation to make. It counts as a foreign list.
  Tensors(const View& view)
      : Tensors(
            &view, [](const void* one, size_t) { return *static_cast<const View*>(one); }, 1,
            false) {}

  explicit operator bool() const { return fetch_ != nullptr; }
  bool is_list() const { return is_list_; }
  bool any_thread() const { return any_thread_; }
  size_t size() const { return size_; }
  View operator[](size_t index) const { return fetch_(list_, index); }

 private:
  friend struct Places;

  static const Tensor& tensor_at(const void* list, size_t index) {
    return static_cast<const Tensor*>(list)[index];
  }
  static View fetch_tensor(const void* list, size_t index) { return tensor_at(list, index).view(); }

  const void* list_ = nullptr;
  Fetch fetch_ = nullptr;
  /// Null for a foreign list, which has no Tensor that a call could give back.
  const Tensor& (*own_)(const void* list, size_t index) = nullptr;
  size_t size_ = 0;
  bool is_list_ = false;
  bool any_thread_ = false;
};

}  // namespace lanewise
