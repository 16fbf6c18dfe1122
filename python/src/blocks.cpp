// lanewise.Blocks and quantize_blocks.
#include "blocks.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "formula.h"
#include "naming.h"
#include "operands.h"
#include "reductions.h"
#include "trace/trace.h"
#include "tracing.h"

namespace lanewise {
namespace {

using namespace nb::literals;

/// The caller's own tensors, which each call checks anew; or a kernel's values.
struct PythonBlocks {
  nb::object codes;
  nb::object scales;
  nb::object tensor_scale;
  BlockFormat format;
  /// The codes' last size, if it is odd. PyTorch shows 4-bit codes only in pairs.
  int64_t odd_width = 0;

  bool is_traced() const { return nb::isinstance<Value>(codes); }
  BlockValues values() const { return {to_value(codes), to_value(scales), to_value(tensor_scale)}; }

  Blocks lend(Caller& caller) const {
    const auto part = [&](nb::handle object, std::string_view name) {
      if (object.is_none()) return Tensor();
      if (is_sequence(object)) throw TypeError(text("Blocks: ", name, " must be one tensor"));
      return naming([&] { return blocks::borrowed(caller.tensors(object)[0]); }, "Blocks: ", name,
                    " ");
    };
    Tensor first = part(codes, "codes");  // its library is that of the results
    const bool has_spare = odd_width != 0 && first.view().rank > 0 &&
                           first.shape().back() == odd_width + 1 &&
                           detail::facts_of(first.dtype()).bits == 4;
    if (has_spare) {
      Shape shape = first.shape();
      --shape.back();
      first = first.as_strided(shape, first.strides());
    }
    return {std::move(first), part(scales, "scales"), format, part(tensor_scale, "tensor_scale")};
  }
};

int64_t odd_width_of(const Shape& shape) {
  return !shape.empty() && shape.back() % 2 != 0 ? shape.back() : 0;
}

const PythonBlocks* as_blocks(nb::handle object) {
  static const PyObject* const type = nb::type<PythonBlocks>().ptr();
  const bool is_one = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())) == type;
  return is_one && nb::inst_ready(object) ? nb::inst_ptr<PythonBlocks>(object) : nullptr;
}

std::optional<Group> to_group(nb::handle block, std::string_view operation) {
  if (block.is_none()) return {};
  if (!nb::isinstance<nb::str>(block))
    return naming([&] { return to_block(block); }, operation, ": ");
  if (nb::cast<std::string_view>(block) == "row") return kRow;
  throw ValueError(text(operation, ": block is ", nb::repr(block).c_str(),
                        ", but must be a size, a pair of them or 'row'"));
}

nb::object block_of(const PythonBlocks& self) {
  const Group block = blocks::block_of(self.format);
  if (block == kRow) return nb::str("row");
  if (block.height() == 0) return nb::int_(block.width());
  return nb::make_tuple(block.height(), block.width());
}

PythonBlocks make_blocks(const nb::object& codes, const nb::object& scales, std::string_view name,
                         nb::handle block, std::string_view scale_layout,
                         const nb::object& tensor_scale, const std::optional<Shape>& shape) {
  const BlockFormat given{
      .name = name, .block = to_group(block, "Blocks"), .scale_layout = scale_layout};
  PythonBlocks made{codes, scales, tensor_scale, blocks::checked(given, "Blocks")};
  if (made.is_traced()) {
    dequantize(made.values(), made.format);  // checks them, and says that the scales are by block
    return made;
  }
  if (shape) made.odd_width = odd_width_of(*shape);
  Caller caller(Caller::Gradients::Ignored);
  const Shape found = made.lend(caller).codes().shape();
  if (shape && *shape != found)
    throw ValueError(text("Blocks: shape is ", *shape, ", but codes has shape ", found));
  return made;
}

nb::tuple logical_shape(const PythonBlocks& self) {
  if (self.is_traced()) throw TypeError("Blocks: a kernel's values have no shape");
  Caller caller(Caller::Gradients::Ignored);
  return to_tuple(self.lend(caller).codes().shape());
}

nb::object wrap(const Caller& caller, const Tensor& tensor) {
  return caller.wrap(Results::Item{{tensor}, false});
}

std::vector<Blocks> lend_all(Caller& caller, nb::handle object, std::string_view operation,
                             std::string_view name) {
  std::vector<Blocks> list;
  const bool is_list = is_sequence(object);
  for (const nb::handle entry : is_list ? nb::tuple(object) : nb::make_tuple(object)) {
    const std::string who = text(operation, ": ", blocks::label(name, is_list, list.size()));
    const PythonBlocks* const found = as_blocks(entry);
    if (found == nullptr || found->is_traced()) {
      throw TypeError(text(who, " is a ", found ? "traced value" : nb::inst_name(entry).c_str(),
                           ", but must be Blocks"));
    }
    list.push_back(naming([&] { return found->lend(caller); }, who, ": "));
  }
  return list;
}

nb::object quantize_objects(nb::handle x, std::string_view name, nb::handle block,
                            std::string_view scale_rule, std::string_view rounding_name,
                            nb::handle seed, std::string_view scale_layout, nb::handle tensor_scale,
                            nb::handle out) {
  constexpr std::string_view kName = "quantize_blocks";
  const BlockFormat format =
      blocks::checked({name, to_group(block, kName), scale_rule, scale_layout}, kName);
  const Rounding rounding = naming([&] { return parse_rounding(rounding_name); }, kName, ": ");
  if (is_traced({&x, 1})) {
    refuse_out(kName, out);
    const BlockValues made =
        quantize_blocks(to_value(x), blocks::with_layout(format, blocks::kPlain), rounding,
                        to_value(seed), to_value(tensor_scale));
    const nb::object of_tensor =
        made.tensor_scale.present() ? nb::cast(made.tensor_scale) : nb::none();
    return nb::cast(PythonBlocks{nb::cast(made.codes), nb::cast(made.scales), of_tensor, format});
  }

  std::array objects{nb::borrow(x), nb::borrow(seed), nb::borrow(tensor_scale)};
  unwrap_host_scalars(objects);
  Caller caller;
  std::vector<Blocks> places;
  if (!out.is_none()) {
    places = lend_all(caller, out, kName, "out");
    if (is_sequence(out) != is_sequence(x) || (places.empty() && nb::len(x) > 0))
      throw ValueError(text(kName, ": out must have one Blocks for each tensor of x"));
    for (PyObject* const entry : entries_of(out)) {
      const PythonBlocks& place = *as_blocks(entry);
      for (const nb::handle part : {place.codes, place.scales, place.tensor_scale})
        caller.written(part);
    }
  }
  const BlockOptions own{rounding, caller.argument(objects[1], kName, "seed"),
                         caller.argument(objects[2], kName, "tensor_scale"), places};
  const std::vector<Blocks> made =
      quantize_blocks(caller.tensors(x), format, own, caller.options());
  caller.finish();
  if (!out.is_none()) return nb::borrow(out);
  nb::list list;
  for (const Blocks& each : made) {
    list.append(PythonBlocks{wrap(caller, each.codes()), wrap(caller, each.scales()),
                             wrap(caller, each.tensor_scale()), format,
                             odd_width_of(each.codes().shape())});
  }
  return is_sequence(x) ? list : nb::object(list[0]);
}

/// A kernel gives a list's tensor scales as one vector, or as one for all.
nb::object tensor_scale_at(nb::handle all, size_t index) {
  if (all.is_none() || nb::len(nb::object(all.attr("shape"))) == 0) return nb::borrow(all);
  if (!nb::isinstance<Tensor>(all)) return all[nb::make_tuple(index, nb::ellipsis())];
  return nb::cast(nb::cast<const Tensor&>(all).as_strided({}, {}, static_cast<int64_t>(index)));
}

nb::object assemble_blocks(nb::handle codes, nb::handle scales, nb::handle tensor_scales,
                           const BlockFormat& format, std::span<const Tensor> new_codes) {
  std::vector<PythonBlocks> all;
  for (PyObject* const each : entries_of(codes)) {
    all.push_back({nb::borrow(each), nb::borrow(entries_of(scales)[all.size()]),
                   tensor_scale_at(tensor_scales, all.size()),
                   blocks::with_layout(format, blocks::kPlain)});
  }
  for (size_t i = 0; i < new_codes.size(); ++i)
    all[i].odd_width = odd_width_of(new_codes[i].shape());
  // torch.compile's stand-ins have no memory. It cannot hold a Blocks, and will call again.
  if (!all.empty() && !Caller::needs_pytorch(codes)) {
    Caller caller;
    std::vector<Blocks> lent;
    for (const PythonBlocks& each : all) lent.push_back(each.lend(caller));
    if (format.scale_layout != blocks::kPlain) {
      lent = blocks::lay_out(lent, format.scale_layout, caller.options());
      for (size_t i = 0; i < all.size(); ++i) {
        all[i].scales = wrap(caller, lent[i].scales());
        all[i].format = format;
      }
    }
  }
  nb::list list;
  for (PythonBlocks& each : all) list.append(std::move(each));
  return is_sequence(codes) ? list : nb::object(list[0]);
}

}  // namespace

bool has_blocks(nb::handle object) {
  const std::span entries = entries_of(object);
  return !entries.empty() && as_blocks(entries[0]) != nullptr;
}

blocks::Input lend_blocks(Caller& caller, nb::handle object, const Definition& kernel,
                          size_t slot) {
  if (slot >= kernel.tensors.size()) {
    throw TypeError(text(kernel.name, ": ", kernel.scalars[slot - kernel.tensors.size()],
                         " is a Blocks, but must be a scalar"));
  }
  return {slot, lend_all(caller, object, kernel.name, kernel.tensors[slot]), is_sequence(object)};
}

nb::object dequantize_blocks(nb::handle x, nb::handle out) {
  if (const PythonBlocks* const one = as_blocks(x); one != nullptr && one->is_traced()) {
    refuse_out("dequantize", out);
    return nb::cast(dequantize(one->values(), blocks::with_layout(one->format, blocks::kPlain)));
  }
  Caller caller;
  blocks::Input input{0, lend_all(caller, x, "dequantize", "x"), is_sequence(x)};
  return caller.finish(blocks::dequantize(std::move(input), caller.options(out)));
}

bool BlockResults::take(nb::handle object, std::vector<Value>& results) {
  const PythonBlocks* const found = as_blocks(object);
  if (found == nullptr || !found->is_traced()) return false;
  entries_.push_back({results.size(), found->format});
  const BlockValues values = found->values();
  results.insert(results.end(), {values.codes, values.scales});
  if (const Value scale = values.tensor_scale; scale.present()) {
    const Trace& trace = Trace::current();
    if (!trace.graph[scale.node()].scope.is_scalar())
      fail<TypeError>("returns a Blocks, so its tensor_scale must be a keyword-only parameter");
    // Only a reduction's result has one element. One that was given would be broadcast.
    // The maximum of an empty tensor is -inf, hence the last step.
    const bool is_reduced = scale.strength() == Value::Strength::Total;
    results.push_back(is_reduced ? scale : max(amax(scale, Over::Tensor), scale));
  }
  return true;
}

bool BlockResults::operator==(const BlockResults& other) const {
  return std::ranges::equal(entries_, other.entries_, [](const Entry& a, const Entry& b) {
    return a.first == b.first && blocks::describe(a.format) == blocks::describe(b.format);
  });
}

void BlockResults::check_places(std::span<const Operand> out, std::string_view kernel) const {
  const auto check = [&](size_t place, DType dtype, std::string_view format) {
    if (place >= out.size()) return;
    const Tensors& tensors = out[place].values.tensors();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const View view = tensors[i];
      if (!view.present() || view.dtype == dtype) continue;
      throw TypeError(text(kernel, ": ",
                           blocks::label(text("out[", place, "]"), tensors.is_list(), i),
                           " has dtype ", view.dtype, ", but ", format, " needs ", dtype));
    }
  };
  for (const Entry& entry : entries_) {
    const blocks::Facts& facts = blocks::facts_of(entry.format);
    check(entry.first, facts.code, facts.name);
    check(entry.first + 1, facts.scale, facts.name);
    if (facts.has_tensor_scale()) check(entry.first + 2, DType::Float32, facts.name);
  }
}

nb::object BlockResults::assemble(nb::handle results, const Results& made) const {
  nb::list all;
  auto entry = entries_.begin();
  for (size_t next = 0; next < nb::len(results);) {
    const bool is_blocks = entry != entries_.end() && entry->first == next;
    const nb::object first = results[next++];
    if (!is_blocks) {
      all.append(first);
      continue;
    }
    std::span<const Tensor> new_codes;
    if (entry->first < made.size()) new_codes = made.items()[entry->first].tensors;
    const BlockFormat& format = entry++->format;
    const nb::object scales = results[next++];
    const nb::object tensor_scales =
        blocks::facts_of(format).has_tensor_scale() ? nb::object(results[next++]) : nb::none();
    all.append(assemble_blocks(first, scales, tensor_scales, format, new_codes));
  }
  return all.size() == 1 ? nb::object(all[0]) : nb::tuple(all);
}

void bind_blocks(nb::module_& module) {
  using Self = const PythonBlocks&;
  nb::class_<PythonBlocks>(module, "Blocks", nb::is_final(),
                           "Codes with a scale for each block, as quantize_blocks gives them.")
      .def(
          "__init__",
          [](PythonBlocks* self, const nb::object& codes, const nb::object& scales,
             std::string_view format, nb::handle block, std::string_view scale_layout,
             const nb::object& tensor_scale, const std::optional<Shape>& shape) {
            new (self) PythonBlocks(
                make_blocks(codes, scales, format, block, scale_layout, tensor_scale, shape));
          },
          "codes"_a, "scales"_a, "format"_a, "block"_a = nb::none(), "scale_layout"_a = "plain",
          "tensor_scale"_a = nb::none(), "shape"_a = nb::none())
      .def_prop_ro("shape", logical_shape)
      .def_ro("codes", &PythonBlocks::codes)
      .def_ro("scales", &PythonBlocks::scales)
      .def_ro("tensor_scale", &PythonBlocks::tensor_scale)
      .def_prop_ro("format", [](Self self) { return self.format.name; })
      .def_prop_ro("block", block_of)
      .def_prop_ro("scale_layout", [](Self self) { return self.format.scale_layout; })
      .def("__reduce__",
           [](Self self) {
             return nb::make_tuple(
                 nb::type<PythonBlocks>(),
                 nb::make_tuple(self.codes, self.scales, self.format.name, block_of(self),
                                self.format.scale_layout, self.tensor_scale, logical_shape(self)));
           })
      .def("__repr__", [](Self self) {
        return nb::str("<lanewise.Blocks {}>").format(blocks::describe(self.format).c_str());
      });

  module.def("quantize_blocks", quantize_objects, "x"_a, "format"_a, nb::kw_only(),
             "block"_a = nb::none(), "scale_rule"_a = "floor", "rounding"_a = "nearest_even",
             "seed"_a = 0, "scale_layout"_a = "plain", "tensor_scale"_a = nb::none(),
             "out"_a = nb::none(),
             "Narrow codes with a scale for each block, as a Blocks or a list of them.");
}

}  // namespace lanewise
