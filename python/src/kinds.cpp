// The key under which a fused layer keeps its plans. In Python, reading these fields took a tenth
// of a model's forward pass.
#include <array>
#include <string>

#include "caller.h"
#include "core/shape.h"
#include "module.h"

namespace lanewise {
namespace {

using namespace nb::literals;

bool is_contiguous(const View& view) {
  int64_t dense = 1;
  for (int d = view.rank - 1; d >= 0; dense *= view.shape[d--]) {
    if (view.shape[d] != 1 && view.strides[d] != dense) return false;
  }
  return true;
}

void append_kind(const View& view, std::string& key) {
  const bool is_empty = count_of(shape_of(view)) == 0;
  const std::array<int64_t, 7> fields{static_cast<int64_t>(view.dtype),
                                      view.device.backend,
                                      view.device.index,
                                      view.rank,
                                      view.rank == 0 ? 0 : view.shape[view.rank - 1],
                                      is_empty ? 1 : 0,
                                      is_contiguous(view) ? 1 : 0};
  key += 't';
  key.append(reinterpret_cast<const char*>(fields.data()), sizeof(fields));
}

/// None if some object is neither None nor a plain tensor that a kernel could take.
nb::object kinds_of(const nb::tuple& objects, nb::handle is_plain) {
  const TorchReader& reader = TorchReader::get();
  std::string key;
  for (const nb::handle object : objects) {
    if (View view; reader.read(reader.impl_of(object.ptr()), view)) {
      append_kind(view, key);
    } else if (object.is_none()) {
      key += 'n';
    } else if (!nb::cast<bool>(is_plain(object))) {
      return nb::none();
    } else {
      try {
        append_kind(Caller(Caller::Gradients::Ignored).tensors(object)[0], key);
      } catch (const std::invalid_argument&) {
        return nb::none();
      }
    }
  }
  return nb::bytes(key.data(), key.size());
}

}  // namespace

void bind_kinds(nb::module_& module) {
  module.def("kinds_of", kinds_of, "objects"_a, "is_plain"_a);
}

}  // namespace lanewise
