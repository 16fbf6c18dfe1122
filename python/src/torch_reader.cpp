#include "torch_reader.h"

#include <algorithm>

#include "objects.h"

namespace lanewise {
namespace {

bool is_at(const void* pointer, nb::handle object) {
  return reinterpret_cast<uintptr_t>(pointer) == nb::cast<uintptr_t>(object.attr("_cdata"));
}

}  // namespace

TorchReader& TorchReader::get() {
  static TorchReader reader;
  return reader;
}

// No pointer is followed before PyTorch has confirmed it, or every field around it.
void TorchReader::check_layout() {
  constexpr ptrdiff_t kFurthest = 256;
  const nb::tuple probes(interop().attr("torch_probes")());
  const nb::handle strided = probes[0];
  const nb::handle without_grad = probes[1];
  const nb::handle overwritten = probes[2];
  const auto impl_in = [](nb::handle object) {
    return reinterpret_cast<const Object*>(object.ptr())->impl;
  };
  const auto counts_versions = [&](nb::handle object) {
    const Impl* const impl = impl_in(object);
    return impl->extras == nullptr && impl->version != nullptr &&
           impl->version->number == nb::cast<uint32_t>(object.attr("_version"));
  };
  const Impl* const impl = impl_in(strided);
  if (!is_at(impl, strided) || !is_at(impl->storage, strided.attr("untyped_storage")())) return;

  const View view = describe(*dlpack::exchange_of(Py_TYPE(strided.ptr())), strided);
  geometry_at_ =
      reinterpret_cast<const char*>(view.shape - 1) - reinterpret_cast<const char*>(impl);
  if (geometry_at_ < ptrdiff_t{sizeof(Impl)} || geometry_at_ > kFurthest) return;
  const Geometry& found = geometry(impl);
  if (found.rank != 2 || found.strides.data() != view.strides ||
      found.count != view.shape[0] * view.shape[1] ||
      impl->storage->data + found.offset * size_of(view.dtype) != view.data) {
    return;
  }
  if (impl->storage->is_checked() || !impl_in(overwritten)->storage->is_checked()) return;
  // Each of the others differs from the second in one way that must not go unseen.
  for (size_t k = 3; k < probes.size(); ++k) {
    if (kind_of(impl_in(probes[k])) == kind_of(impl_in(without_grad))) return;
  }
  const Autograd* const empty = impl_in(without_grad)->autograd;
  if (impl->autograd == nullptr || empty == nullptr ||
      !is_at(impl->autograd->grad, strided.attr("grad")))
    return;
  if (!counts_versions(strided) || !counts_versions(without_grad)) return;
  no_tensor_ = empty->grad;
  tensor_type_ = Py_TYPE(strided.ptr());
  parameter_type_ = Py_TYPE(without_grad.ptr());
}

void TorchReader::learn(nb::handle object, const View& described) {
  constexpr size_t kMaxKinds = 256;
  if (!checked_ && nb::cast<bool>(interop().attr("is_torch")(object))) {
    checked_ = true;
    try {
      check_layout();
    } catch (const nb::python_error&) {
      return;  // a PyTorch that lacks what the probes use is left to DLPack
    }
  }
  const Impl* const impl = impl_of(object.ptr());
  if (impl == nullptr || impl->storage == nullptr || known_.size() == kMaxKinds) return;
  if (std::ranges::count(known_, kind_of(impl), &Known::kind) > 0) return;
  known_.push_back({kind_of(impl), described.dtype, described.device});
  View found;
  const bool agrees = read(impl, found) && found.data == described.data &&
                      found.rank == described.rank && found.shape == described.shape &&
                      found.strides == described.strides;
  if (!agrees) known_.pop_back();
}

}  // namespace lanewise
