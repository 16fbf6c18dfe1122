// Blocks, and quantize_blocks on tensors.
#include "formats/blocks.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>

#include "core/enums.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "ops/registry.h"
#include "plan/overlap.h"
#include "schedule/kernel_cache.h"

namespace lanewise {
namespace {

using namespace blocks;

constexpr std::string_view kName = "quantize_blocks";

int rank_needed(const BlockFormat& format) { return block_of(format).height() != 0 ? 2 : 1; }

const Kernel& quantizer(const BlockFormat& format, Rounding rounding) {
  using Key = std::tuple<std::string_view, Group, std::string_view, Rounding>;
  static std::map<Key, Kernel> kernels;
  const auto body = [plain = with_layout(format, kPlain), rounding](Value x, Value seed,
                                                                    Value given, Value kept) {
    const BlockValues made = quantize_blocks(x, plain, rounding, seed, given);
    if (made.tensor_scale.present()) assign(kept, made.tensor_scale);
    return std::tuple(made.codes, made.scales);
  };
  return *find_or_make(kernels, {format.name, block_of(format), format.scale_rule, rounding}, [&] {
    return kernel(text(kName), {"x"}, {"seed", "tensor_scale", "out.tensor_scale"}, body);
  });
}

Tensor input_at(Tensors x, size_t index, const BlockFormat& format) {
  const auto who = [&] { return text(kName, ": ", label("x", x.is_list(), index), " "); };
  View view;
  try {
    view = x[index];
  } catch (const TypeError& error) {
    throw TypeError(who() + error.what());
  } catch (const ValueError& error) {
    throw ValueError(who() + error.what());
  }
  if (!view.present()) throw TypeError(who() + "is missing, but must be a tensor");
  if (view.rank < rank_needed(format)) {
    throw ValueError(text(who(), "has shape ", shape_of(view), ", which has too few axes for ",
                          describe(format)));
  }
  return borrowed(view);
}

/// A stage with blocks gathers a transposed input an element at a time, but a copy turns it by
/// patches, and saves more than it costs. This gives the inputs with such copies, or else nothing.
std::vector<Tensor> with_rows_contiguous(std::vector<Tensor> inputs, const Options& options) {
  static const Kernel copy = kernel(text(kName), {"x"}, [](Value x) { return x; });
  constexpr int64_t kFewestToCopy = 1 << 16;
  std::vector<Tensor> from;
  std::vector<Tensor> to;
  for (Tensor& x : inputs) {
    const bool is_transposed =
        x.shape().back() > 1 && x.strides().back() > 1 && std::ranges::count(x.strides(), 1) > 0;
    if (!is_transposed || x.size() < kFewestToCopy || x.device() != inputs[0].device()) continue;
    from.push_back(x);
    x = to.emplace_back(
        allocate(x.shape(), padded_strides(x.shape(), 1), x.dtype(), x.device(), options));
  }
  if (from.empty()) return {};
  copy({from}, {.out = to, .stream = options.stream, .host = options.host});
  return inputs;
}

Blocks new_blocks(const Tensor& x, const BlockFormat& format, const Options& options) {
  const Facts& facts = facts_of(format);
  const int64_t to_a_byte = 8 / detail::facts_of(facts.code).bits;
  const Tensor codes =
      allocate(x.shape(), padded_strides(x.shape(), to_a_byte), facts.code, x.device(), options);
  return {
      codes, new_scales(codes, format, options), format,
      facts.has_tensor_scale() ? allocate({}, {}, DType::Float32, x.device(), options) : Tensor()};
}

const Blocks& checked_place(std::span<const Blocks> out, size_t index, bool is_list,
                            const Tensor& x, const BlockFormat& format) {
  const Blocks& place = out[index];
  const auto refuse = [&](const auto&... why) {
    throw ValueError(text(kName, ": ", label("out", is_list, index), why...));
  };
  if (describe(place.format()) != describe(format))
    refuse(" is ", describe(place.format()), ", but the result is ", describe(format));
  if (place.codes().shape() != x.shape())
    refuse(" has shape ", place.codes().shape(), ", but the result has shape ", x.shape());
  if (!place.codes().writable()) refuse(".codes is read-only");
  // Swizzled scales are written last, which is too late to refuse them.
  if (!place.scales().writable()) refuse(".scales is read-only");
  if (format.scale_layout == kSwizzled && place.scales().strides()[0] == 0 && x.size() > 0)
    refuse(".scales repeats its elements, but is written");
  return place;
}

/// No one launch sees swizzled scales beside the other tensors, so none would find them overlap.
void check_swizzled_apart(std::span<const Tensor> x, std::span<const Blocks> out, bool is_list) {
  constexpr std::string_view kScales = ".scales";
  struct Region {
    uint64_t begin;
    uint64_t end;
    const Tensor* tensor;
    size_t index;
    std::string_view part;  // of `out`, or empty for `x`
  };
  const auto address = [](const Tensor& of) { return std::bit_cast<uintptr_t>(of.view().data); };
  std::vector<Region> regions;
  for (size_t i = 0; i < x.size(); ++i) {
    const auto add = [&](const Tensor& tensor, std::string_view part) {
      if (!tensor.view().present() || tensor.size() == 0) return;
      const Extent extent = extent_of(tensor.shape(), tensor.strides()).value_or(Extent{});
      regions.push_back({address(tensor) + byte_offset(extent.first, tensor.dtype()),
                         address(tensor) + byte_end(extent.end, tensor.dtype()), &tensor, i, part});
    };
    add(x[i], "");
    add(out[i].codes(), ".codes");
    add(out[i].scales(), kScales);
    add(out[i].tensor_scale(), ".tensor_scale");
  }
  const auto check = [&](const Region& scales, const Region& other) {
    const Tensor& a = *scales.tensor;
    const Tensor& b = *other.tensor;
    if (a.device() != b.device()) return;
    const Overlap found = overlap(a.view(), address(a), WholeBytes(b.view()).view(), address(b));
    if (found == Overlap::No) return;
    throw ValueError(text(kName, ": ", label("out", is_list, scales.index), kScales,
                          found == Overlap::Yes ? " overlaps " : " may overlap ",
                          label(other.part.empty() ? "x" : "out", is_list, other.index), other.part,
                          ", and is written"));
  };
  std::ranges::stable_sort(regions, {}, &Region::begin);
  for (auto first = regions.begin(); first != regions.end(); ++first) {
    for (auto next = first + 1; next != regions.end() && next->begin < first->end; ++next) {
      if (first->part == kScales) {
        check(*first, *next);
      } else if (next->part == kScales) {
        check(*next, *first);
      }
    }
  }
}

}  // namespace

Tensor blocks::borrowed(const View& view) {
  if (!view.present()) return {};
  const auto at = [&](auto* data) {
    return Tensor(data, view.dtype, {view.shape, view.shape + view.rank},
                  {view.strides, view.strides + view.rank}, view.device);
  };
  return view.writable ? at(view.data) : at(static_cast<const void*>(view.data));
}

Blocks::Blocks(Tensor codes, Tensor scales, const BlockFormat& format, Tensor tensor_scale)
    : codes_(std::move(codes)),
      scales_(std::move(scales)),
      tensor_scale_(std::move(tensor_scale)),
      format_(checked(format, "Blocks")) {
  const Facts& facts = facts_of(format_);
  const auto check = [&](const Tensor& part, std::string_view name, DType dtype) {
    if (!part.view().present())
      throw TypeError(text("Blocks: ", name, " is missing, but ", facts.name, " needs it"));
    if (part.dtype() != dtype) {
      throw TypeError(text("Blocks: ", name, " has dtype ", part.dtype(), ", but ", facts.name,
                           " needs ", dtype));
    }
    if (part.device() != codes_.device()) {
      throw ValueError(
          text("Blocks: ", name, " is on ", part.device(), ", but codes is on ", codes_.device()));
    }
  };
  check(codes_, "codes", facts.code);
  check(scales_, "scales", facts.scale);
  if (codes_.view().rank < rank_needed(format_)) {
    throw ValueError(text("Blocks: codes has shape ", codes_.shape(),
                          ", which has too few axes for ", describe(format_)));
  }
  if (const Shape needed = scales_shape(codes_.shape(), format_); scales_.shape() != needed) {
    throw ValueError(text("Blocks: scales has shape ", scales_.shape(), ", but ", describe(format_),
                          " needs ", needed, " for codes of shape ", codes_.shape()));
  }
  if (!facts.has_tensor_scale()) {
    if (!tensor_scale_.view().present()) return;
    throw ValueError(text("Blocks: tensor_scale is given, but ", facts.name, " has none"));
  }
  check(tensor_scale_, "tensor_scale", DType::Float32);
  if (tensor_scale_.size() != 1) {
    throw ValueError(text("Blocks: tensor_scale has shape ", tensor_scale_.shape(),
                          ", but must have one element"));
  }
}

std::vector<Blocks> quantize_blocks(Tensors x, const BlockFormat& format, const BlockOptions& own,
                                    const Options& options) {
  const BlockFormat known = checked(format, kName);
  check_enum(own.rounding, kRoundingCount, kName, ": rounding");
  if (!x) throw TypeError(text(kName, ": x is missing, but must be a tensor"));
  if (options.out) throw ValueError(text(kName, ": out must be Blocks, in BlockOptions"));
  if (!own.out.empty() && own.out.size() != x.size()) {
    throw ValueError(
        text(kName, ": out has ", own.out.size(), " entries, but x has ", x.size(), " tensors"));
  }
  const bool is_list = x.is_list();
  std::vector<Tensor> inputs;
  std::vector<Blocks> made;
  std::vector<Scalar> tensor_scales;
  made.reserve(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const Tensor& input = inputs.emplace_back(input_at(x, i, known));
    made.push_back(own.out.empty() ? new_blocks(input, known, options)
                                   : checked_place(own.out, i, is_list, input, known));
    if (facts_of(known).has_tensor_scale()) tensor_scales.emplace_back(made[i].tensor_scale());
  }
  if (made.empty()) return made;
  if (!own.out.empty() && known.scale_layout == kSwizzled)
    check_swizzled_apart(inputs, own.out, is_list);
  inputs = with_rows_contiguous(std::move(inputs), options);
  if (!inputs.empty()) x = is_list ? Tensors(inputs) : Tensors(inputs[0]);

  const Argument kept = tensor_scales.empty() ? Argument()
                        : is_list             ? Argument(tensor_scales)
                                              : Argument(tensor_scales[0]);
  const bool is_stochastic = own.rounding == Rounding::Stochastic;
  const std::array arguments{Argument(x), is_stochastic ? ops::as_seed(own.seed) : Argument(),
                             own.tensor_scale, kept};
  const auto store = [&](std::span<const Blocks> to) {
    const std::array out{each<&Blocks::codes>(to, is_list), each<&Blocks::scales>(to, is_list)};
    quantizer(known, own.rounding)(arguments, out, options);
  };
  if (known.scale_layout == kSwizzled) {
    const Unswizzled staged(made, options);
    staged.clear_padding();
    store(staged.blocks());
    staged.write();
  } else {
    store(made);
  }
  return made;
}

Blocks quantize_blocks(const Tensor& x, const BlockFormat& format, const BlockOptions& own,
                       const Options& options) {
  return quantize_blocks(Tensors(x), format, own, options)[0];
}

}  // namespace lanewise
