#include "backends/sycl/dialect.h"

#include <array>

#include "codegen/expression.h"
#include "core/text.h"
#include "ir/lower.h"

namespace lanewise::sycl {
namespace {

// A kernel in place may load an element as one type, and store it as a part of another.
constexpr std::string_view kPrelude = R"(#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
typedef uchar u8;
typedef ushort __attribute__((may_alias)) u16;
typedef uint __attribute__((may_alias)) u32;
typedef ulong __attribute__((may_alias)) u64;
typedef int i32;
typedef long i64;
typedef float f32;
typedef uint2 u32x2;
typedef uint4 u32x4;
#define TO(type, x) ((type)(x))
#define U64(digits) digits##ul
#define as_f32 as_float
#define bits_f32 as_uint
#define as_f64 as_double
#define bits_f64 as_ulong
#define div_f32(a, b) ((a) / (b))
#define div_f64(a, b) ((a) / (b))
#define sqrt_f32 sqrt
#define sqrt_f64 sqrt
#define fma_f32 fma
#define fma_f64 fma
#define abs_f32 fabs
#define abs_f64 fabs
#define neg_f32(x) (-(x))
#define neg_f64(x) (-(x))
#define mulhi mul_hi
#define AT(type, address) (*(__global type*)(address))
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
#define store_x2(address, x, y) AT(u32x2, address) = (u32x2)(x, y)
#define store_x4(address, x, y, z, w) AT(u32x4, address) = (u32x4)(x, y, z, w)
#define WORKGROUP ((u32)get_group_id(0))
#define THREAD ((u32)get_local_id(0))
#define EXACT
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define SHARED(type, name, count) __local type name[count]
#define PREFETCH(address)
#define FUNCTION static
)";

constexpr std::string_view kOptimized = "#define UNROLL _Pragma(\"unroll\")\n";

// Intel's CPU runtime runs a workgroup's threads in turn from one barrier to the next, and saves
// the values that differ between them. Its optimizer takes a negated float to be the same in all,
// so after `v = -x[THREAD]; BARRIER();` every thread has the last one's `v`. It also makes
// negations of its own, as from `x * -1`, so no spelling is safe. Without it every variable is
// saved. Only grouped programs carry a thread's floats across a barrier.
constexpr std::string_view kUnoptimized = "#define UNROLL\n#pragma clang optimize off\n";

std::string entry(std::string_view shared, int inline_words) {
  return text("typedef struct { u64 words[", inline_words > 0 ? inline_words : 2,
              "]; } Arguments;\n",
              inline_words > 0 ? "#define TABLE(i) arguments.words[i]\n#define ITEMS 1u\n"
                               : "#define TABLE(i) ((__global const u64*)arguments.words[0])[i]\n"
                                 "#define ITEMS ((u32)arguments.words[1])\n",
              "__kernel __attribute__((reqd_work_group_size(", kWorkgroup,
              ", 1, 1))) void run(const Arguments arguments) {\n", shared);
}

std::string opencl_type(DType type) {
  if (is_float(type)) return type == DType::Float32 ? "float" : "double";
  const int size = size_of(type);
  return text(is_signed(type) ? "" : "u", size == 1   ? "char"
                                          : size == 2 ? "short"
                                          : size == 4 ? "int"
                                                      : "long");
}

/// Statements that convert `x` and return the result, by OpenCL's own function; or nothing.
std::string conversion(const CastSpec& spec) {
  const auto is_wide_float = [](DType type) { return is_float(type) && !is_narrow(type); };
  if (spec.rounding == Rounding::Stochastic || spec.from == spec.to) return "";
  constexpr std::array kModes{"_rte", "_rtz", "_rtp", "_rtn"};
  const char* const mode = kModes.at(static_cast<int>(spec.rounding));
  if (is_wide_float(spec.from) && is_integer(spec.to)) {
    return text("return convert_", opencl_type(spec.to), spec.saturate ? "_sat" : "", mode, "(x)",
                is_narrow(spec.to) ? text(" & ", element_mask(spec.to), "u;") : ";");
  }
  if (spec.saturate) return "";
  if (is_wide_float(spec.from) && spec.to == DType::Float16) {
    return text("u16 y; vstore_half", mode, "(x, 0, (half*)&y); return y;");
  }
  if (spec.from == DType::Float16 && spec.to == DType::Float32) {
    return "u16 y = (u16)x; return vload_half(0, (const half*)&y);";
  }
  if (is_wide_float(spec.to) && (is_wide_float(spec.from) || is_integer(spec.from))) {
    return text("return convert_", opencl_type(spec.to), mode, "((", opencl_type(spec.from),
                ")x);");
  }
  return "";
}

// Drivers differ, so OpenCL's conversions run only when the verifier asks for them.
Helper native(const Graph& graph, const Node& node) {
  if (node.op != Op::Cast || (node.imm & kUncorrected) == 0) return {};
  const CastSpec spec = cast_spec(graph, node);
  const std::string function =
      text(spec.from, "_to_", spec.to, "_", name(spec.rounding), spec.saturate ? "_saturate" : "");
  return {function, text("static ", type_name(spec.to), " ", function, "(", type_name(spec.from),
                         " x) { ", conversion(spec), " }\n")};
}

}  // namespace

bool has_conversion(const CastSpec& spec) { return !conversion(spec).empty(); }

Source source_for(const Program& program, const Flaws& flaws, bool is_for_cpu) {
  const bool is_unoptimized = is_for_cpu && program.kind == Program::Kind::Grouped;
  const std::string prelude = text(kPrelude, is_unoptimized ? kUnoptimized : kOptimized);
  return print(program, {prelude, entry, kMaxInlineWords, native, flaws});
}

}  // namespace lanewise::sycl
