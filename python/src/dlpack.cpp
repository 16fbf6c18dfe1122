#include "dlpack.h"

#include <nanobind/nanobind.h>

#include <array>
#include <map>
#include <memory>

#include "core/text.h"
#include "lanewise/error.h"
#include "objects.h"

namespace lanewise::dlpack {
namespace {

constexpr const char* kLegacyName = "dltensor";
constexpr const char* kVersionedName = "dltensor_versioned";

/// By DType.
constexpr std::array<uint8_t, kDTypeCount> kCodes{6, 0, 0, 0, 0,  1,  1,  1, 1,
                                                  2, 4, 2, 2, 10, 12, 11, 13};

/// By code and size in bytes: the DType plus one, or zero.
constexpr auto kDTypes = [] {
  std::array<std::array<uint8_t, 9>, 16> table{};
  for (int i = 0; i < kDTypeCount; ++i) table[kCodes[i]][size_of(static_cast<DType>(i))] = i + 1;
  return table;
}();

DType dtype_of(Type type) {
  constexpr uint8_t kComplex = 5;
  const bool in_table = type.code < 16 && type.bits % 8 == 0 && type.bits <= 64 && type.lanes == 1;
  const int known = in_table ? kDTypes[type.code][type.bits / 8] : 0;
  if (known != 0) return static_cast<DType>(known - 1);
  if (type.code == kComplex) throw TypeError("is complex, but must be real");
  throw TypeError(
      text("has an unsupported dtype (DLPack code ", type.code, ", ", type.bits, " bits)"));
}

template <class Managed>
PyObject* export_as(const Tensor& tensor, const char* name) {
  struct Loan : Managed {
    Tensor kept;
  };
  auto loan = std::make_unique<Loan>(Loan{{}, tensor});
  const View view = loan->kept.view();
  loan->tensor = {
      view.data,
      view.device.dlpack_type(),
      view.device.index,
      view.rank,
      {kCodes[static_cast<int>(view.dtype)], static_cast<uint8_t>(8 * size_of(view.dtype)), 1},
      view.shape,
      view.strides,
      0};
  loan->release = [](Managed* self) { delete static_cast<Loan*>(self); };
  if constexpr (std::is_same_v<Managed, Versioned>) {
    loan->major = 1;
    loan->minor = 1;
    loan->flags = view.writable ? 0 : Versioned::kReadOnly;
  }
  // A consumer renames the capsule, and then releases the tensor itself.
  return PyCapsule_New(static_cast<Managed*>(loan.release()), name, [](PyObject* capsule) {
    const char* const unused = std::is_same_v<Managed, Versioned> ? kVersionedName : kLegacyName;
    if (PyCapsule_IsValid(capsule, unused) == 0) return;
    auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, unused));
    managed->release(managed);
  });
}

nb::object capsule_of(nb::handle object) {
  try {
    return object.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 1));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return object.attr("__dlpack__")();
  }
}

}  // namespace

const Exchange* exchange_of(PyTypeObject* type) {
  static std::map<PyTypeObject*, const Exchange*> known;
  const auto [entry, is_new] = known.try_emplace(type, nullptr);
  if (!is_new) return entry->second;
  const nb::handle object(reinterpret_cast<PyObject*>(type));
  object.inc_ref();  // so that no other type gets its address
  const nb::object capsule = nb::getattr(object, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api =
      static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->major == 1 && api->describe != nullptr) entry->second = api;
  return entry->second;
}

Stream current_stream(const Exchange& exchange, Device device) {
  constexpr int kOneApi = 14;
  const int type = device.dlpack_type();
  Stream stream;
  if (exchange.current_stream(type, device.index, &stream.handle) != 0) throw nb::python_error();
  if (type != kOneApi || stream.handle != nullptr) return stream;
  // PyTorch's exchange knows only the streams of CUDA and ROCm.
  return {reinterpret_cast<void*>(nb::cast<uintptr_t>(interop().attr("xpu_queue")(device.index)))};
}

View view_of(const Description& tensor) {
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          tensor.shape,
          tensor.strides,
          static_cast<int16_t>(tensor.rank),
          dtype_of(tensor.type),
          true,
          Device::from_dlpack(tensor.device_type, tensor.device_index)};
}

PyObject* to_capsule(const Tensor& tensor, bool versioned) {
  return versioned ? export_as<Versioned>(tensor, kVersionedName)
                   : export_as<Legacy>(tensor, kLegacyName);
}

Tensor from_object(PyObject* object) {
  // The capsule stays unconsumed, so its own destructor releases the tensor.
  const nb::object capsule = capsule_of(object);
  View view;
  if (PyCapsule_IsValid(capsule.ptr(), kVersionedName) != 0) {
    const auto* managed =
        static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), kVersionedName));
    view = view_of(managed->tensor);
    view.writable = (managed->flags & Versioned::kReadOnly) == 0;
  } else if (PyCapsule_IsValid(capsule.ptr(), kLegacyName) != 0) {
    view = view_of(static_cast<Legacy*>(PyCapsule_GetPointer(capsule.ptr(), kLegacyName))->tensor);
  } else {
    throw TypeError("gave no DLPack capsule");
  }
  return owning(view, capsule);
}

}  // namespace lanewise::dlpack
