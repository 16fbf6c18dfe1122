#include "backends/metal/dialect.h"

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::metal {
namespace {

// Metal contracts even with fast math off, unless a pragma forbids it.
constexpr std::string_view kPrelude = R"msl(#include <metal_stdlib>
#pragma METAL fp contract(off)
#pragma STDC FP_CONTRACT OFF
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef int i32;
typedef long i64;
typedef float f32;
typedef uint2 u32x2;
typedef uint4 u32x4;
struct Part { u32 items; u32 first_workgroup; };
#define TO(type, x) static_cast<type>(x)
#define U64(digits) digits##ul
#define as_f32 as_type<f32>
#define bits_f32 as_type<u32>
#define div_f32 metal::precise::divide
#define sqrt_f32 metal::precise::sqrt
#define fma_f32 metal::fma
#define abs_f32(x) as_f32(bits_f32(x) & 0x7fffffffu)
#define neg_f32(x) as_f32(bits_f32(x) ^ 0x80000000u)
#define mulhi metal::mulhi
#define AT(type, address) (*reinterpret_cast<device type*>(address))
#define load1(address) TO(u32, AT(u8, address))
#define load2(address) TO(u32, AT(u16, address))
#define load4(address) AT(u32, address)
#define load8(address) AT(u64, address)
#define load_x2(address) AT(u32x2, address)
#define load_x4(address) AT(u32x4, address)
#define store1(address, x) AT(u8, address) = TO(u8, x)
#define store2(address, x) AT(u16, address) = TO(u16, x)
#define store4(address, x) AT(u32, address) = (x)
#define store8(address, x) AT(u64, address) = (x)
#define store_x2(address, x, y) AT(u32x2, address) = uint2(x, y)
#define store_x4(address, x, y, z, w) AT(u32x4, address) = uint4(x, y, z, w)
#define TABLE(i) table[i]
#define ITEMS part.items
#define WORKGROUP (part.first_workgroup + workgroup)
#define THREAD thread_index
#define EXACT
#define UNROLL _Pragma("clang loop unroll(full)")
#define BARRIER() metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup)
#define SHARED(type, name, count) threadgroup type name[count]
#define PREFETCH(address)
#define FUNCTION static inline
)msl";

std::string entry(std::string_view shared, int /*inline_words*/) {
  return text("[[kernel]] [[max_total_threads_per_threadgroup(", kWorkgroup, ")]]\nvoid ",
              kKernelName, R"((const device u64* table [[buffer(0)]],
         constant Part& part [[buffer(1)]],
         u32 workgroup [[threadgroup_position_in_grid]],
         u32 thread_index [[thread_position_in_threadgroup]]) {
)",
              shared);
}

}  // namespace

Dialect dialect(Flaws flaws) {
  flaws.has_float64 = false;
  return {kPrelude, entry, 0, [](const Graph&, const Node&) { return Helper{}; }, flaws};
}

std::string emit(const Program& program, std::string_view target) {
  if (!target.empty()) {
    throw ValueError(text("metal: target is '", target, "', but one source serves every GPU"));
  }
  return print(program, dialect({})).text;
}

}  // namespace lanewise::metal
