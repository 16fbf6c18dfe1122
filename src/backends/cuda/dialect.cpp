#include "backends/cuda/dialect.h"

#include "backends/cuda/instructions.h"
#include "core/text.h"

namespace lanewise::cuda {
namespace {

constexpr std::string_view kPrelude = R"(typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
typedef uint2 u32x2;
typedef uint4 u32x4;
#define TO(type, x) ((type)(x))
#define U64(digits) digits##ull
#define as_f32 __uint_as_float
#define bits_f32 __float_as_uint
#define as_f64(x) __longlong_as_double((i64)(x))
#define bits_f64(x) ((u64)__double_as_longlong(x))
#define div_f32 __fdiv_rn
#define div_f64 __ddiv_rn
#define sqrt_f32 __fsqrt_rn
#define sqrt_f64 __dsqrt_rn
#define fma_f32 __fmaf_rn
#define fma_f64 __fma_rn
#define abs_f32 fabsf
#define abs_f64 fabs
#define neg_f32(x) (-(x))
#define neg_f64(x) (-(x))
#define mulhi __umulhi
#define AT(type, address) (*(type*)__cvta_global_to_generic(address))
#define load1(address) ((u32)AT(u8, address))
#define load2(address) ((u32)AT(u16, address))
#define load4(address) AT(u32, address)
#define load8(address) AT(u64, address)
#define load_x2(address) AT(u32x2, address)
#define load_x4(address) AT(u32x4, address)
#define store1(address, x) AT(u8, address) = (u8)(x)
#define store2(address, x) AT(u16, address) = (u16)(x)
#define store4(address, x) AT(u32, address) = (x)
#define store8(address, x) AT(u64, address) = (x)
#define store_x2(address, x, y) AT(u32x2, address) = make_uint2(x, y)
// A plain assignment may be split into words, to share code with the branch for odd addresses.
#define store_x4(address, x, y, z, w) asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" \
  ::"l"(address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory")
#define WORKGROUP blockIdx.x
#define THREAD threadIdx.x
#define EXACT
#define UNROLL _Pragma("unroll")
#define BARRIER() __syncthreads()
#define SHARED(type, name, count) __shared__ type name[count]
#define PREFETCH(address) asm volatile("prefetch.global.L2 [%0];" ::"l"(address))
#define BOUNDS(threads) __launch_bounds__(threads)
#define FUNCTION __device__ __forceinline__
#define SHUFFLE(word, distance) __shfl_xor_sync(~0u, word, distance)
)";

/// Left to itself the compiler takes so many registers that too few workgroups fit.
std::string to_fit(int workgroups) {
  return text("#undef BOUNDS\n#define BOUNDS(threads) __launch_bounds__(threads, ", workgroups,
              ")\n#define FORGET(word) asm volatile(\"\" : \"+r\"(word))\n");
}

std::string entry(std::string_view shared, int inline_words) {
  const std::string arguments =
      inline_words > 0
          ? text("struct Arguments { u64 words[", inline_words, "]; };\n",
                 "#define TABLE(i) arguments.words[i]\n#define ITEMS 1u\n")
          : "struct Arguments { const u64* table; u32 items; };\n"
            // Without brackets, a sum's constant becomes part of the load.
            "#define TABLE(i) __ldg(arguments.table + i)\n#define ITEMS arguments.items\n";
  return text(arguments, "extern \"C\" __global__ void BOUNDS(", kWorkgroup,
              ") run(const Arguments arguments) {\n", shared);
}

}  // namespace

Dialect dialect(int architecture) {
  constexpr int kWarp = 32;
  return {.prelude = kPrelude,
          .entry = entry,
          .max_inline_words = kMaxInlineWords,
          .native = [=](const Graph& graph,
                        const Node& node) { return native(graph, node, architecture); },
          .subgroup = kWarp,
          .to_fit = to_fit,
          .word_of = [=](const Graph& graph, const Node& node,
                         int bits) { return word_of(graph, node, bits, architecture); }};
}

}  // namespace lanewise::cuda
