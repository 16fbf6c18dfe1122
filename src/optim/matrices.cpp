#include "optim/matrices.h"

#include <array>

#include "core/shape.h"
#include "core/text.h"

namespace lanewise {
namespace {

/// The view lasts until this thread's next.
View as_matrix(View view) {
  thread_local std::array<int64_t, 2> shape;
  thread_local std::array<int64_t, 2> strides;
  // The plan refuses such a tensor.
  if (!extent_of(shape_of(view), strides_of(view))) return view;
  const bool is_empty = count_of(shape_of(view)) == 0;
  shape = {view.shape[0], 1};
  strides = {view.strides[0], 1};
  for (int d = view.rank - 1; d > 0; --d) {
    if (shape[1] == 1) {
      strides[1] = view.strides[d];
    } else if (view.shape[d] != 1 && !is_empty && view.strides[d] != shape[1] * strides[1]) {
      throw ValueError(text("has shape ", shape_of(view), " and strides ", strides_of(view),
                            ", but 8-bit state needs the axes after the first in row-major order"));
    }
    shape[1] *= view.shape[d];
  }
  view.shape = shape.data();
  view.strides = strides.data();
  view.rank = 2;
  return view;
}

}  // namespace

void refuse_flattening(const Rule& rule) {
  throw ValueError(text(rule.kernel.definition().name, ": works along an axis, so with ",
                        "state_bits=8 no parameter can have over two dimensions"));
}

Matrices::Matrices(const Rule& rule, std::span<Argument> lists, std::span<Argument> coded) {
  if (std::ranges::all_of(coded, [](const Argument& x) { return !x.tensors(); })) return;
  try {
    find_shapes(lists[0].tensors(), coded);
  } catch (const std::invalid_argument&) {
    return;  // the plan reads them next, and names the one at fault
  }
  if (shapes_.empty()) return;
  using Per = Rule::State::Per;
  for (const Rule::State& state : rule.state) {
    if (state.per == Per::Rows || state.per == Per::Columns) refuse_flattening(rule);
  }
  lists_.reserve(lists.size() + coded.size());
  const auto replace = [&](Argument& argument) {
    const Tensors own = argument.tensors();
    if (!own) return;
    argument = Tensors(&lists_.emplace_back(List{own, &shapes_}), fetch, own.size(), own.is_list(),
                       own.any_thread());
  };
  std::ranges::for_each(lists, replace);
  for (size_t k = 0; k < coded.size(); k += 2) replace(coded[k]);
}

void Matrices::find_shapes(const Tensors& params, std::span<const Argument> coded) {
  for (size_t i = 0; i < params.size(); ++i) {
    const auto is_there = [&](const Argument& list) {
      return i < list.tensors().size() && list.tensors()[i].present();
    };
    if (params[i].rank <= 2 || std::ranges::none_of(coded, is_there)) continue;
    const View param = params[i];
    shapes_.resize(params.size());
    shapes_[i].assign(param.shape, param.shape + param.rank);
  }
}

View Matrices::fetch(const void* list, size_t index) {
  const auto& [tensors, shapes] = *static_cast<const List*>(list);
  const View view = tensors[index];
  if (!view.present() || index >= shapes->size() || (*shapes)[index].empty()) return view;
  const std::span<const int64_t> wanted = (*shapes)[index];
  if (!std::ranges::equal(shape_of(view), wanted)) {
    throw ValueError(
        text("has shape ", shape_of(view), ", but params[", index, "] has shape ", wanted));
  }
  return as_matrix(view);
}

}  // namespace lanewise
