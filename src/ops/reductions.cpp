#include "ops/reductions.h"

#include <map>

#include "core/lock.h"
#include "lanewise/reductions.h"

namespace lanewise {
namespace ops {

Value Reduction::operator()(Value x, const Span& span) const {
  const Group* const group = std::get_if<Group>(&span);
  return group != nullptr ? over_group(x, *group) : over_tensors(x, std::get<Over>(span));
}

const Kernel& Reduction::kernel(const Span& span) const {
  static auto& kernels = *new std::map<std::pair<const Reduction*, Span>, Kernel>;
  const std::scoped_lock lock(setup_mutex());
  const auto known = kernels.find({this, span});
  if (known != kernels.end()) return known->second;
  const auto body = [this, span](Value x) { return (*this)(x, span); };
  return kernels.emplace(std::pair(this, span), lanewise::kernel(name, {"x"}, body)).first->second;
}

}  // namespace ops

#define LANEWISE_REDUCTION(function, place)                                 \
  Results function(Tensors x, Over over, const Options& options) {          \
    return ops::kReductions[place].kernel(over)({x}, options);              \
  }                                                                         \
  Results function(Tensors x, const Group& group, const Options& options) { \
    return ops::kReductions[place].kernel(group)({x}, options);             \
  }
LANEWISE_REDUCTION(sum, 0)
LANEWISE_REDUCTION(mean, 1)
LANEWISE_REDUCTION(amax, 2)
LANEWISE_REDUCTION(amin, 3)
#undef LANEWISE_REDUCTION

}  // namespace lanewise
