#include "lanewise/tensor.h"

#include <algorithm>
#include <utility>

#include "core/backend.h"
#include "core/enums.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

Shape row_major(Shape shape, DType dtype) {
  if (!shape.empty()) shape.back() = padded_width(shape.back(), dtype);
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) {
    strides[d - 2] = strides[d - 1] * std::max<int64_t>(shape[d - 1], 1);
  }
  return strides;
}

std::byte* advance(void* data, int64_t elements, DType dtype) {
  return static_cast<std::byte*>(data) + byte_offset(elements, dtype);
}

}  // namespace

Tensor::Tensor(void* data, DType dtype, Shape shape, Shape strides, Device device,
               std::shared_ptr<void> owner)
    : data_(data),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      owner_(std::move(owner)),
      dtype_(dtype),
      device_(device),
      present_(true) {
  check_enum(dtype, kDTypeCount, "tensor: dtype");
  if (shape_.size() > kMaxRank) {
    throw ValueError(text("tensor: has ", shape_.size(), " dimensions, but at most ", kMaxRank,
                          " are supported"));
  }
  if (!count_of(shape_)) throw ValueError(text("tensor: shape ", shape_, " is out of range"));
  if (strides_.empty()) strides_ = row_major(shape_, dtype);
  const auto extent = strides_.size() == shape_.size() ? extent_of(shape_, strides_) : std::nullopt;
  if (!extent) throw ValueError(text("tensor: strides ", strides_, " do not fit shape ", shape_));
  if (!can_lie(dtype, shape_, strides_))
    throw ValueError(text("tensor: strides are ", strides_, ", but ", kPackingNeed));
  first_ = extent->first;
  end_ = extent->end;
}

Tensor::Tensor(const void* data, DType dtype, Shape shape, Shape strides, Device device,
               std::shared_ptr<void> owner)
    : Tensor(const_cast<void*>(data), dtype, std::move(shape), std::move(strides), device,
             std::move(owner)) {
  writable_ = false;
}

Tensor Tensor::empty(Shape shape, DType dtype, Device device, Shape strides) {
  Tensor tensor(static_cast<void*>(nullptr), dtype, std::move(shape), std::move(strides), device);
  if (tensor.first_ < 0) throw ValueError(text("empty: strides ", tensor.strides_, " go backward"));
  tensor.owner_ = runtime(device).allocate(byte_end(std::max<int64_t>(tensor.end_, 1), dtype));
  tensor.data_ = tensor.owner_.get();
  return tensor;
}

Tensor Tensor::zeros(Shape shape, DType dtype, Device device, Shape strides) {
  constexpr int64_t kPiece = 1 << 22;
  Tensor tensor = empty(std::move(shape), dtype, device, std::move(strides));
  const int64_t bytes = byte_end(tensor.end_, dtype);
  const std::vector<std::byte> zeros(std::min(bytes, kPiece));
  for (int64_t done = 0; done < bytes; done += kPiece) {
    runtime(device).upload(advance(tensor.data_, done, DType::UInt8), zeros.data(),
                           std::min(bytes - done, kPiece), {});
  }
  return tensor;
}

int64_t Tensor::size() const { return count_of(shape_).value_or(0); }

Tensor Tensor::as_strided(Shape shape, Shape strides, int64_t offset) const {
  if (strides.size() != shape.size()) {
    throw ValueError(text("as_strided: strides ", strides, " do not fit shape ", shape));
  }
  Tensor view(data_, dtype_, std::move(shape), std::move(strides), device_, owner_);
  if (offset < first_ - view.first_ || offset > end_ - view.end_) {
    throw ValueError(text("as_strided: shape ", view.shape_, ", strides ", view.strides_,
                          " and offset ", offset, " leave the tensor's memory"));
  }
  if (is_nibble(dtype_) && offset % 2 != 0) {
    throw ValueError(
        text("as_strided: offset is ", offset, ", so the ", dtype_, " view starts inside a byte"));
  }
  view.data_ = advance(data_, offset, dtype_);
  view.first_ = first_ - offset;
  view.end_ = end_ - offset;
  view.writable_ = writable_;
  return view;
}

}  // namespace lanewise
