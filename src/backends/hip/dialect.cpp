#include "backends/hip/dialect.h"

#include "backends/cuda/dialect.h"
#include "core/text.h"

namespace lanewise::hip {
namespace {

/// What HIP needs after CUDA's prelude.
constexpr std::string_view kDifferences = R"(#ifdef __HIP__
// AMD's __fsqrt_rn is its native square root, which promises no rounding.
#define __fsqrt_rn __builtin_sqrtf
// Tensors are in global memory, and the table is constant.
#define __cvta_global_to_generic(address) (void*)(__attribute__((address_space(1))) void*)(address)
#define __ldg(word) (*(const __attribute__((address_space(4))) u64*)(u64)(word))
#undef store_x4
#define store_x4(address, x, y, z, w) AT(u32x4, address) = make_uint4(x, y, z, w)
#undef PREFETCH
#define PREFETCH(address)
#endif
// A launch has fewer than 2^32 threads, so a larger one comes in parts.
#define run(table) run(table, const u32 first_workgroup)
#undef WORKGROUP
#define WORKGROUP (first_workgroup + blockIdx.x)
)";

}  // namespace

Dialect dialect(const Flaws& flaws) {
  Dialect hip = cuda::dialect(0);
  static const std::string prelude = text(hip.prelude, kDifferences);
  hip.prelude = prelude;
  // The verifier has yet to vouch for any of AMD's conversion instructions.
  hip.native = [](const Graph&, const Node&) { return Helper{}; };
  hip.word_of = {};
  hip.flaws = flaws;
  hip.subgroup = 1;  // nor has a shuffle run on any of its GPUs
  hip.to_fit = {};   // its second bound means something else
  return hip;
}

}  // namespace lanewise::hip
