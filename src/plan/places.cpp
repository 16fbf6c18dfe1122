// A Results may outlive the tensors of `out`, so it holds copies. A copy allocates its shape unless
// it goes over an earlier one, and so each thread keeps the last few for that. Blocks from
// core/recycled.h cannot serve: Results and Tensor show callers plain std::vectors.
#include "plan/places.h"

#include <algorithm>
#include <array>

namespace lanewise {
namespace {

using Items = std::vector<Results::Item>;

/// A static Results dies after its thread's variables.
thread_local bool is_thread_ending = false;

struct Spares {
  ~Spares() { is_thread_ending = true; }

  /// The latest first. Their tensors refer to no memory.
  std::array<Items, 16> all;
};
thread_local Spares spares;

/// Lists as long as those of `out`, or else none.
Items take_spare(std::span<const Tensors> out) {
  if (is_thread_ending) return {};
  const auto length = [](const Results::Item& item) { return item.tensors.size(); };
  const auto found = std::ranges::find_if(spares.all, [&](const Items& items) {
    return std::ranges::equal(items, out, {}, length, &Tensors::size);
  });
  return found == spares.all.end() ? Items() : std::move(*found);
}

void keep_spare(Items items) {
  const Tensor none;
  for (Results::Item& item : items) std::ranges::fill(item.tensors, none);
  if (is_thread_ending) return;
  const auto place = std::find_if(spares.all.begin(), spares.all.end() - 1,
                                  [](const Items& each) { return each.empty(); });
  *place = std::move(items);
  std::rotate(spares.all.begin(), place, place + 1);
}

}  // namespace

Results::~Results() {
  if (is_reused_ && !results_.empty()) keep_spare(std::move(results_));
}

Results Places::as_results(std::span<const Tensors> out) {
  if (std::ranges::any_of(out, [](const Tensors& place) { return place.own_ == nullptr; }))
    return Results();
  Results results(take_spare(out));
  results.is_reused_ = true;
  results.results_.resize(out.size());
  add_to(results.results_, out);
  return results;
}

void Places::add_to(Items& results, std::span<const Tensors> out) {
  for (size_t k = 0; k < std::min(results.size(), out.size()); ++k) {
    const Tensors& place = out[k];
    if (place.own_ == nullptr) continue;
    results[k].is_list = place.is_list();
    results[k].tensors.resize(place.size());
    for (size_t i = 0; i < place.size(); ++i) results[k].tensors[i] = place.own_(place.list_, i);
  }
}

}  // namespace lanewise
