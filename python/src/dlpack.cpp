#include "dlpack.h"

#include <array>
#include <map>
#include <memory>
#include <optional>

#include "core/nibbles.h"
#include "core/text.h"
#include "lanewise/error.h"
#include "lanewise/metal.h"
#include "mps.h"
#include "objects.h"

namespace lanewise::dlpack {
namespace {

constexpr const char* kLegacyName = "dltensor";
constexpr const char* kVersionedName = "dltensor_versioned";
constexpr const char* kExchangeName = "dlpack_exchange_api";
/// The version that has all our dtypes.
constexpr DLPackVersion kVersion{1, 1};

/// By DType.
constexpr std::array<uint8_t, kDTypeCount> kCodes{6, 0, 0, 0,  0,  1,  1,  1,  1, 2,
                                                  4, 2, 2, 10, 12, 11, 13, 14, 17};

/// By code and size in bytes: the DType plus one, or zero.
constexpr auto kDTypes = [] {
  std::array<std::array<uint8_t, 9>, 16> table{};
  for (int i = 0; i < kDTypeCount; ++i) {
    if (!is_nibble(static_cast<DType>(i))) table[kCodes[i]][size_of(static_cast<DType>(i))] = i + 1;
  }
  return table;
}();

/// As PyTorch has it: an element is a byte's pair, so the last axis is half as long.
constexpr DLDataType kFloat4Pair{kCodes[static_cast<int>(DType::Float4E2M1FN)], 4, 2};

DType dtype_of(DLDataType type) {
  if (type.code == kFloat4Pair.code && type.bits == 4 && type.lanes == 2)
    return DType::Float4E2M1FN;
  const bool in_table = type.code < 16 && type.bits % 8 == 0 && type.bits <= 64 && type.lanes == 1;
  const int known = in_table ? kDTypes[type.code][type.bits / 8] : 0;
  if (known != 0) return static_cast<DType>(known - 1);
  if (type.code == kDLComplex) throw TypeError("is complex, but must be real");
  throw TypeError(
      text("has an unsupported dtype (DLPack code ", type.code, ", ", type.bits, " bits)"));
}

/// Pinned memory is the CPU's. Managed memory is the GPU's, where its library has work queued.
Device device_of(DLDevice device) {
  switch (device.device_type) {
    case kDLCUDAHost:
    case kDLROCMHost: return {};
    case kDLCUDAManaged: return Device::from_dlpack(kDLCUDA, device.device_id);
    case kDLMetal: return Device("metal");
    default: return Device::from_dlpack(device.device_type, device.device_id);
  }
}

/// Makes a view of pairs count nibbles. Its shape and strides last until this thread's next.
void count_nibbles(View& view) {
  thread_local std::array<int64_t, kMaxRank> shape;
  thread_local std::array<int64_t, kMaxRank> strides;
  const Tensor pairs(view.data, DType::UInt8, {view.shape, view.shape + view.rank},
                     {view.strides, view.strides + (view.strides == nullptr ? 0 : view.rank)});
  const int last = std::max(view.rank - 1, 0);
  const int64_t width = view.rank == 0 ? 1 : pairs.shape()[last];
  if (width > 1 && pairs.size() > 0 && pairs.strides()[last] != 1)
    throw ValueError(text("has strides ", pairs.strides(), ", but ", kPackingNeed));
  for (int d = 0; d < last; ++d) {
    shape[d] = pairs.shape()[d];
    strides[d] = shape[d] > 1 && pairs.size() > 0 ? 2 * pairs.strides()[d] : 0;
  }
  shape[last] = 2 * width;
  strides[last] = 1;
  view.shape = shape.data();
  view.strides = strides.data();
  view.rank = static_cast<int16_t>(last + 1);
}

/// `view` is of the tensor's whole bytes.
DLTensor describe(const Tensor& tensor, const View& view) {
  DLTensor described{
      view.data,
      {type_of(view.device), view.device.index},
      view.rank,
      {kCodes[static_cast<int>(view.dtype)], static_cast<uint8_t>(8 * size_of(view.dtype)), 1},
      const_cast<int64_t*>(view.shape),
      const_cast<int64_t*>(view.strides),
      0};
  if (is_nibble(tensor.dtype())) described.dtype = kFloat4Pair;
  if (described.device.device_type == kDLMetal) {
    const auto [buffer, offset] = tensor.size() > 0 ? metal::locate(tensor) : metal::Location{};
    described.data = buffer;
    described.byte_offset = offset;
  }
  return described;
}

template <class Managed>
PyObject* export_as(const Tensor& tensor) {
  static constexpr bool kIsVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* kName = kIsVersioned ? kVersionedName : kLegacyName;
  struct Loan : Managed {
    Tensor kept;
    std::optional<WholeBytes> bytes;
  };
  auto loan = std::make_unique<Loan>();
  loan->kept = tensor;
  loan->dl_tensor = describe(loan->kept, loan->bytes.emplace(loan->kept.view()).view());
  loan->deleter = [](Managed* self) { delete static_cast<Loan*>(self); };
  if constexpr (kIsVersioned) {
    loan->version = kVersion;
    loan->flags = tensor.writable() ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY;
  }
  // A consumer renames the capsule, and then releases the tensor itself.
  return PyCapsule_New(static_cast<Managed*>(loan.release()), kName, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, kName) == 0) return;
    auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName));
    managed->deleter(managed);
  });
}

/// Null for anything but a capsule of that name.
template <class Content>
const Content* content_of(nb::handle capsule, const char* name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  return static_cast<const Content*>(PyCapsule_GetPointer(capsule.ptr(), name));
}

struct Answer {
  nb::object capsule;
  /// The producer would not answer without a copy.
  bool is_copy = false;
  /// It was asked for a capsule with flags.
  bool knows_versions = true;
};

/// Asks in the newest way that the producer understands.
Answer ask(nb::handle object) {
  const nb::object method = object.attr("__dlpack__");
  const nb::object version = nb::make_tuple(kVersion.major, kVersion.minor);
  bool is_copy = false;
  try {
    return {call_python(method, nb::arg("max_version") = version, nb::arg("copy") = false)};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    is_copy = !error.matches(PyExc_TypeError);
  }
  try {
    return {call_python(method, nb::arg("max_version") = version), is_copy};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return {call_python(method), is_copy, false};
}

}  // namespace

const Exchange* exchange_of(PyTypeObject* type) {
  static std::map<PyTypeObject*, const Exchange*> known;
  const auto [entry, is_new] = known.try_emplace(type, nullptr);
  if (!is_new) return entry->second;
  const nb::handle object(reinterpret_cast<PyObject*>(type));
  object.inc_ref();  // so that no other type gets its address
  const nb::object capsule = nb::getattr(object, "__dlpack_c_exchange_api__", nb::none());
  const auto* header = content_of<DLPackExchangeAPIHeader>(capsule, kExchangeName);
  while (header != nullptr && header->version.major != kVersion.major) header = header->prev_api;
  const auto* api = reinterpret_cast<const Exchange*>(header);
  if (api != nullptr && api->dltensor_from_py_object_no_sync != nullptr) entry->second = api;
  return entry->second;
}

DLDeviceType type_of(Device device) {
  return mps::is_metal(device) ? kDLMetal : static_cast<DLDeviceType>(device.dlpack_type());
}

Stream current_stream(const Exchange& exchange, Device device) {
  const DLDeviceType type = type_of(device);
  Stream stream;
  if (type == kDLMetal) return stream;  // DLPack does not say what one would be; see mps.h
  if (exchange.current_work_stream(type, device.index, &stream.handle) != 0) {
    throw nb::python_error();
  }
  if (type != kDLOneAPI || stream.handle != nullptr) return stream;
  // PyTorch's exchange knows only the streams of CUDA and ROCm.
  const nb::object queue = call_python(interop().attr("xpu_queue"), device.index);
  return {reinterpret_cast<void*>(nb::cast<uintptr_t>(queue))};
}

View view_of(const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank) {
    throw ValueError(text("has ", tensor.ndim, " dimensions, but the limit is ", kMaxRank));
  }
  View view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
            tensor.shape,
            tensor.strides,
            static_cast<int16_t>(tensor.ndim),
            dtype_of(tensor.dtype),
            true,
            device_of(tensor.device)};
  if (is_nibble(view.dtype)) count_nibbles(view);
  return view;
}

Tensor to_tensor(const DLTensor& tensor, bool writable, nb::handle owner) {
  View view = view_of(tensor);
  view.writable = writable;
  if (tensor.device.device_type != kDLMetal) return owning(view, owner);

  // On Metal `data` is an id<MTLBuffer>, which a tensor without elements may lack.
  view.data = nullptr;
  Tensor layout = owning(view, owner);
  if (layout.size() == 0) return layout;
  try {
    const Tensor placed = metal::tensor(tensor.data, tensor.byte_offset, view.dtype, layout.shape(),
                                        layout.strides());
    view.data = placed.data();
    view.device = placed.device();
    return owning(view, owner, placed.owner());
  } catch (const ValueError& error) {
    throw ValueError(text("cannot be used in place (", error.what(), ")"));
  }
}

PyObject* to_capsule(const Tensor& tensor, bool versioned) {
  return versioned ? export_as<DLManagedTensorVersioned>(tensor)
                   : export_as<DLManagedTensor>(tensor);
}

// The capsule stays unconsumed, so its own destructor releases the tensor.
Tensor from_object(nb::handle object) {
  const auto [capsule, is_copy, knows_versions] = ask(object);
  if (const auto* managed = content_of<DLManagedTensorVersioned>(capsule, kVersionedName)) {
    if (managed->version.major != kVersion.major) {
      throw TypeError(text("gave a capsule of DLPack ", managed->version.major, ".",
                           managed->version.minor, ", but must give one of version 1"));
    }
    constexpr uint64_t kUnwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    return to_tensor(managed->dl_tensor, !is_copy && (managed->flags & kUnwritable) == 0, capsule);
  }
  const auto* legacy = content_of<DLManagedTensor>(capsule, kLegacyName);
  if (legacy == nullptr) throw TypeError("gave no DLPack capsule");
  // It has no flags. JAX, whose arrays must not change, gives one even when asked for flags.
  return to_tensor(legacy->dl_tensor, !is_copy && !knows_versions, capsule);
}

}  // namespace lanewise::dlpack
