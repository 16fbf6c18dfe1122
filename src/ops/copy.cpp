// Copies of tensors. Between devices only a run of bytes can move, so a kernel first gathers the
// elements of a slice where it lies, or scatters them afterwards.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "core/backend.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "core/text.h"
#include "lanewise/kernel.h"
#include "plan/overlap.h"

namespace lanewise {
namespace {

/// The other half of a row's last byte is then no element, and a write zeroes it.
bool ends_within_a_byte(const Tensor& tensor) {
  return is_nibble(tensor.dtype()) && (tensor.shape().empty() || tensor.shape().back() % 2 != 0);
}

/// The same memory as unsigned words, which every device copies bit for bit; or as nibbles, if
/// whole bytes would be too much. An axis along which `model` repeats has one element.
Tensor as_words(const Tensor& tensor, const Tensor& model) {
  constexpr std::array kWords{DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64};
  const WholeBytes bytes(tensor.view());
  const View view = ends_within_a_byte(tensor) ? tensor.view() : bytes.view();
  Shape shape(view.shape, view.shape + view.rank);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (model.strides()[d] == 0) shape[d] = 1;
  }
  const DType word =
      is_nibble(view.dtype) ? view.dtype : kWords[std::countr_zero<unsigned>(size_of(view.dtype))];
  return {view.data, word, shape, {view.strides, view.strides + view.rank}, view.device};
}

/// On the default stream, since the caller's may be another device's.
void copy_within_device(const Tensor& from, const Tensor& to) {
  static const Kernel copy = kernel("copy_to", {"x"}, [](Value x) { return x; });
  copy({as_words(from, to)}, {.out = as_words(to, to)});
  synchronize(to.device());
}

/// A tensor's strides once its gaps are closed. Each keeps its sign and its place in their order,
/// so what repeats still does. Windows that overlap stay as they are, if that takes less room.
Shape without_gaps(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  Shape strides = tensor.strides();
  if (tensor.size() == 0) return strides;
  std::vector<size_t> axes(shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, {},
                           [&](size_t d) { return std::abs(shape[d] > 1 ? strides[d] : 0); });
  // A row of nibbles takes whole bytes, even if it has but one.
  const bool is_packed = is_nibble(tensor.dtype()) && !shape.empty();
  int64_t count = is_packed ? padded_width(shape.back(), tensor.dtype()) : 1;
  for (const size_t d : axes) {
    if (shape[d] == 1 || strides[d] == 0 || (is_packed && d + 1 == shape.size())) continue;
    strides[d] = strides[d] < 0 ? -count : count;
    count *= shape[d];
  }
  const Extent span = *extent_of(shape, tensor.strides());
  const bool is_smaller =
      byte_end(count, tensor.dtype()) < byte_end(span.end - span.first, tensor.dtype());
  return is_smaller ? strides : tensor.strides();
}

bool has_strides(const Tensor& tensor, const Shape& strides) {
  for (size_t d = 0; d < strides.size(); ++d) {
    if (tensor.shape()[d] > 1 && tensor.strides()[d] != strides[d]) return false;
  }
  return true;
}

/// Unlike Tensor::empty's, its strides may go backward.
Tensor room_for(const Tensor& tensor, const Shape& strides, Device device) {
  const Extent span = *extent_of(tensor.shape(), strides);
  return Tensor::empty({span.end - span.first}, tensor.dtype(), device)
      .as_strided(tensor.shape(), strides, -span.first);
}

/// One of the two is on the host, and `to` has the strides of `from` without gaps.
void transfer(Tensor from, const Tensor& to, Stream stream) {
  if (!has_strides(from, to.strides()) || ends_within_a_byte(from)) {
    synchronize(to.device().is_host() ? from.device() : to.device(), stream);
    const Tensor gathered = room_for(from, to.strides(), from.device());
    copy_within_device(from, gathered);
    from = gathered;
  }
  const Extent span = *extent_of(to.shape(), to.strides());
  const int64_t first = byte_offset(span.first, to.dtype());
  const size_t bytes = byte_end(span.end, to.dtype()) - first;
  const std::byte* const source = static_cast<std::byte*>(from.data()) + first;
  std::byte* const target = static_cast<std::byte*>(to.data()) + first;
  if (to.device().is_host()) return runtime(from.device()).download(target, source, bytes, stream);
  runtime(to.device()).upload(target, source, bytes, stream);
}

void check_copy(const Tensor& x, const Tensor& out) {
  for (const auto& [name, tensor] : {std::pair("x", &x), std::pair("out", &out)}) {
    if (!tensor->view().present())
      throw TypeError(text("copy_to: ", name, " is missing, but must be a tensor"));
    if (tensor->data() == nullptr && tensor->size() > 0)
      throw ValueError(text("copy_to: ", name, " has no memory"));
  }
  if (out.dtype() != x.dtype()) {
    throw TypeError(text("copy_to: out has dtype ", out.dtype(), ", but x has dtype ", x.dtype(),
                         "; use cast"));
  }
  if (out.shape() != x.shape())
    throw ValueError(text("copy_to: out has shape ", out.shape(), ", but x has shape ", x.shape()));
  if (!out.writable()) throw ValueError("copy_to: out is read-only");
  if (const Overlap found = self_overlap(out.view()); found != Overlap::No) {
    throw ValueError(text("copy_to: out ", found == Overlap::Yes ? "overlaps" : "may overlap",
                          " itself: shape ", out.shape(), ", strides ", out.strides()));
  }
}

}  // namespace

Tensor Tensor::to(Device device, Stream stream) const {
  if (device == device_ || !present_) return *this;
  if (data_ == nullptr && size() > 0) throw ValueError("to: x has no memory");
  stream = to_wait_for(stream, "to");
  if (!device.is_host() && !device_.is_host()) return to(Device(), stream).to(device);
  Tensor copy = room_for(*this, without_gaps(*this), device);
  if (size() > 0) transfer(*this, copy, stream);
  return copy;
}

void Tensor::copy_to(const Tensor& out, Stream stream) const {
  check_copy(*this, out);
  if (size() == 0 || is_compile_only(stream)) return;
  stream = to_wait_for(stream, "copy_to");
  if (out.device_ == device_) {
    synchronize(device_, stream);
    return copy_within_device(*this, out);
  }
  if (!out.device_.is_host() && !device_.is_host()) return to(Device(), stream).copy_to(out);
  if (has_strides(out, without_gaps(*this))) return transfer(*this, out, stream);
  copy_within_device(to(out.device_, stream), out);
}

}  // namespace lanewise
