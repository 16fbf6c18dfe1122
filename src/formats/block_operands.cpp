// Runs any kernel on Blocks, through a variant that takes their scales too.
#include <algorithm>
#include <forward_list>

#include "formats/blocks.h"
#include "formats/quantized.h"
#include "schedule/kernel_cache.h"

namespace lanewise {
namespace blocks {
namespace {

/// A parameter that takes codes, and their format.
using Coded = std::pair<size_t, BlockFormat>;

/// Its tensors are the kernel's and then the scales; its scalars, the kernel's and then the tensor
/// scales.
Definition define_variant(const Definition& kernel, const std::vector<Coded>& coded) {
  Definition variant = kernel;
  for (const auto& [slot, format] : coded) {
    variant.tensors.push_back(kernel.tensors[slot] + ".scales");
    variant.scalars.push_back(kernel.tensors[slot] + ".tensor_scale");
  }
  // The kernel owns its variants, so it outlives them.
  variant.body = [&kernel, coded](std::span<const Value> values) {
    const std::span scales = values.subspan(kernel.tensors.size(), coded.size());
    const std::span tensor_scales = values.last(coded.size());
    std::vector<Value> arguments(values.begin(), scales.begin());
    arguments.insert(arguments.end(), scales.end(), tensor_scales.begin());
    for (size_t k = 0; const auto& [slot, format] : coded) {
      arguments[slot] = lanewise::dequantize({values[slot], scales[k], tensor_scales[k]}, format);
      ++k;
    }
    return kernel.body(arguments);
  };
  return variant;
}

const Kernel& variant_of(const Kernel& kernel, std::span<const Input> inputs) {
  std::vector<Coded> coded;
  std::string key;
  for (const Input& input : inputs) {
    coded.emplace_back(input.slot, with_layout(input.list[0].format(), kPlain));
    key += text(input.slot, " is ", describe(coded.back().second), ";");
  }
  return *find_or_make(kernel.cache()->variants, key, [&] {
    return make_variant(kernel, define_variant(kernel.definition(), coded));
  });
}

void check_formats(const Definition& kernel, const Input& input) {
  const std::string& name = kernel.tensors[input.slot];
  for (size_t i = 1; i < input.list.size(); ++i) {
    const std::string first = describe(input.list[0].format());
    const std::string own = describe(input.list[i].format());
    if (own == first) continue;
    throw ValueError(
        text(kernel.name, ": ", name, "[", i, "] is ", own, ", but ", name, "[0] is ", first));
  }
}

}  // namespace

Results run(const Kernel& kernel, std::span<const Input> inputs, std::vector<Operand> arguments,
            std::span<const Operand> out, const Options& options, Host* first) {
  const Definition& definition = kernel.definition();
  std::forward_list<Unswizzled> staged;
  std::forward_list<std::vector<Scalar>> lists;
  for (size_t next = definition.tensors.size(); const Input& input : inputs) {
    check_formats(definition, input);
    std::span<const Blocks> list = input.list;
    if (list[0].format().scale_layout == kSwizzled) {
      staged.emplace_front(list, Options{.stream = options.stream, .host = first}).read();
      list = staged.front().blocks();
    }
    arguments[input.slot] = each<&Blocks::codes>(list, input.is_list);
    arguments.insert(arguments.begin() + static_cast<ptrdiff_t>(next++),
                     each<&Blocks::scales>(list, input.is_list));
    std::vector<Scalar>& tensor_scales = lists.emplace_front();
    for (const Blocks& entry : list) tensor_scales.emplace_back(entry.tensor_scale());
    const bool has_several = input.is_list && facts_of(list[0].format()).has_tensor_scale();
    arguments.emplace_back(has_several ? Argument(tensor_scales) : Argument(tensor_scales[0]));
  }
  return lanewise::run(variant_of(kernel, inputs), arguments, out, options);
}

Results dequantize(Input x, const Options& options) {
  static const Kernel copy = kernel("dequantize", {"x"}, [](Value value) { return value; });
  if (x.list.empty()) return copy({std::span<const Tensor>()}, options);
  const Operand out(options.out);
  return run(copy, {&x, 1}, {Operand()}, {&out, 1}, options, options.host);
}

}  // namespace blocks

Results dequantize(const Blocks& x, const Options& options) {
  return blocks::dequantize({0, {x}, false}, options);
}

Results dequantize(std::span<const Blocks> x, const Options& options) {
  return blocks::dequantize({0, {x.begin(), x.end()}, true}, options);
}

}  // namespace lanewise
