// A short cut to a PyTorch tensor's description.
//
// Through DLPack and `.grad` a step spends about 2 µs on each parameter, which is most of its time
// on a long list. Reading the few fields in place costs a tenth of that. DLPack stays the
// authority: the layout below is checked against PyTorch's own answers before it is used, and a
// kind of tensor is read only after DLPack has described one of that kind in the same way.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <vector>

#include "lanewise/tensor.h"

namespace lanewise {

class TorchReader {
 public:
  /// PyTorch's TensorImpl.
  struct Impl;

  /// The interpreter lock guards it.
  static TorchReader& get();

  /// Takes note of what DLPack has said of an ordinary tensor.
  void learn(nanobind::handle object, const View& described);

  /// Null for anything but a plain Tensor or Parameter, and if the layout is not as expected.
  const Impl* impl_of(PyObject* object) const {
    if (Py_TYPE(object) != tensor_type_ && Py_TYPE(object) != parameter_type_) return nullptr;
    return reinterpret_cast<const Object*>(object)->impl;
  }

  /// False if DLPack must be asked.
  bool read(const Impl* impl, View& into) const;

  /// Null if there is no gradient.
  const Impl* grad_of(const Impl* impl) const;

  /// Tells autograd that the tensor has changed.
  static void raise_version(const Impl* impl);

  // A long list misses the caches at every pointer. Each of these needs the one before to be done.
  // GCC drops a call to a function that only prefetches, unless it is inlined first.
  [[gnu::always_inline]] static void prefetch(const Impl* impl);
  [[gnu::always_inline]] static void prefetch_storage(const Impl* impl);
  [[gnu::always_inline]] static void prefetch_grad(const Impl* impl);
  [[gnu::always_inline]] static void prefetch_version(const Impl* impl);

 private:
  static constexpr size_t kInlineRank = 5;

  struct Object {
    PyObject head;
    const Impl* impl;
  };
  struct Storage {
    std::array<uint64_t, 2> counted;
    std::byte* data;
    const void* deleter;
    std::array<uint64_t, 3> context_device_and_size;
    std::array<bool, 3> plain_flags;
    /// Any of these makes PyTorch check an access, as to memory that a CUDA graph has overwritten.
    std::array<bool, 4> checks;

    bool is_checked() const { return std::bit_cast<uint32_t>(checks) != 0; }
  };
  struct Autograd {
    std::array<uint64_t, 5> named;
    const Impl* grad;
  };
  struct Version {
    std::array<uint64_t, 2> counted;
    std::atomic<uint32_t> number;
  };
  struct Geometry {
    size_t rank;
    std::array<int64_t, kInlineRank> shape;
    std::array<int64_t, kInlineRank> strides;
    int64_t offset;
    int64_t count;
    uint64_t dtype_device_and_flags;
    uint64_t dispatch_keys;
  };
  /// Sparse, negated, wrapped and copy-on-write tensors all differ from plain ones in these.
  struct Kind {
    uint64_t dtype_and_device;
    uint64_t dispatch_keys;
    const void* deleter;

    bool operator==(const Kind&) const = default;
  };
  struct Known {
    Kind kind;
    DType dtype;
    Device device;
  };

  const Geometry& geometry(const Impl* impl) const {
    return *reinterpret_cast<const Geometry*>(reinterpret_cast<const char*>(impl) + geometry_at_);
  }
  Kind kind_of(const Impl* impl) const;
  void check_layout();

  bool checked_ = false;
  PyTypeObject* tensor_type_ = nullptr;
  PyTypeObject* parameter_type_ = nullptr;
  ptrdiff_t geometry_at_ = 0;
  const Impl* no_tensor_ = nullptr;
  std::vector<Known> known_;
};

struct TorchReader::Impl {
  std::array<uint64_t, 2> counted;
  const Storage* storage;
  const Autograd* autograd;
  const void* extras;
  /// Null for a tensor made in inference mode.
  Version* version;
};

inline TorchReader::Kind TorchReader::kind_of(const Impl* impl) const {
  constexpr uint64_t kFiveBytes = (uint64_t{1} << 40) - 1;
  return {geometry(impl).dtype_device_and_flags & kFiveBytes, geometry(impl).dispatch_keys,
          impl->storage->deleter};
}

inline bool TorchReader::read(const Impl* impl, View& into) const {
  if (impl == nullptr || impl->storage == nullptr || impl->storage->is_checked()) return false;
  const Geometry& found = geometry(impl);
  std::byte* const data = impl->storage->data;
  if (found.rank > kInlineRank || (data == nullptr && found.count != 0)) return false;
  const Kind kind = kind_of(impl);
  for (const Known& known : known_) {
    if (known.kind != kind) continue;
    // Field by field: GCC copies a whole View by wide loads, which wait for the narrow stores.
    into.data = found.count == 0 ? nullptr : data + found.offset * size_of(known.dtype);
    into.shape = found.shape.data();
    into.strides = found.strides.data();
    into.rank = static_cast<int16_t>(found.rank);
    into.dtype = known.dtype;
    into.writable = true;
    into.device = known.device;
    return true;
  }
  return false;
}

inline const TorchReader::Impl* TorchReader::grad_of(const Impl* impl) const {
  return impl->autograd == nullptr || impl->autograd->grad == no_tensor_ ? nullptr
                                                                         : impl->autograd->grad;
}

inline void TorchReader::raise_version(const Impl* impl) {
  if (impl->version != nullptr) impl->version->number.fetch_add(1, std::memory_order_relaxed);
}

inline void TorchReader::prefetch_version(const Impl* impl) {
  if (impl != nullptr && impl->version != nullptr) __builtin_prefetch(&impl->version->number, 1);
}

inline void TorchReader::prefetch(const Impl* impl) {
#pragma GCC unroll 4
  for (const int at : {16, 80, 144, 183})
    __builtin_prefetch(reinterpret_cast<const char*>(impl) + at);
}

inline void TorchReader::prefetch_storage(const Impl* impl) {
  if (impl == nullptr || impl->storage == nullptr) return;
  __builtin_prefetch(&impl->storage->data);
  __builtin_prefetch(&impl->storage->checks);
}

inline void TorchReader::prefetch_grad(const Impl* impl) {
  if (impl != nullptr && impl->autograd != nullptr) __builtin_prefetch(&impl->autograd->grad);
}

}  // namespace lanewise
