#include "backends/vulkan/dialect.h"

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::vulkan {
namespace {

// abs and neg go through the bits, since a driver may flush in its own.
constexpr std::string_view kPrelude = R"(#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#define u8 uint
#define u16 uint
#define u32 uint
#define u64 uint64_t
#define i32 int
#define i64 int64_t
#define f32 float
#define f64 double
#define u32x2 uvec2
#define u32x4 uvec4
#define TO(type, x) to_##type(x)
#define to_u8 uint
#define to_u16 uint
#define to_u32 uint
#define to_u64 uint64_t
#define to_i32 int
#define to_i64 int64_t
#define bits_f32 floatBitsToUint
#define bits_f64 doubleBitsToUint64
#define div_f32(a, b) ((a) / (b))
#define div_f64(a, b) ((a) / (b))
#define sqrt_f32 sqrt
#define sqrt_f64 sqrt
#define fma_f32 fma
#define fma_f64 fma
#define abs_f32(x) as_f32(bits_f32(x) & 0x7fffffffu)
#define abs_f64(x) as_f64(bits_f64(x) & 0x7ffffffffffffffful)
#define neg_f32(x) as_f32(bits_f32(x) ^ 0x80000000u)
#define neg_f64(x) as_f64(bits_f64(x) ^ 0x8000000000000000ul)
#define mulhi(a, b) u32(u64(a) * u64(b) >> 32)
#define POINTER(bytes) layout(buffer_reference, std430, buffer_reference_align = bytes) buffer
POINTER(1) At1 { uint8_t held; };
POINTER(2) At2 { uint16_t held; };
POINTER(4) At4 { u32 held; };
POINTER(8) At8 { u64 held; };
POINTER(8) AtX2 { u32x2 held; };
POINTER(16) AtX4 { u32x4 held; };
readonly restrict POINTER(8) Table { u64 words[]; };
#define load1(address) u32(At1(address).held)
#define load2(address) u32(At2(address).held)
#define load4(address) At4(address).held
#define load8(address) At8(address).held
#define load_x2(address) AtX2(address).held
#define load_x4(address) AtX4(address).held
#define store1(address, x) At1(address).held = uint8_t(x)
#define store2(address, x) At2(address).held = uint16_t(x)
#define store4(address, x) At4(address).held = (x)
#define store8(address, x) At8(address).held = (x)
#define store_x2(address, x, y) AtX2(address).held = u32x2(x, y)
#define store_x4(address, x, y, z, w) AtX4(address).held = u32x4(x, y, z, w)
#define WORKGROUP (gl_WorkGroupID.x + arguments.first_workgroup)
#define THREAD gl_LocalInvocationID.x
#define ITEMS arguments.items
#define EXACT precise
#define BARRIER() barrier()
#define SHARED(type, name, count) shared type name[count]
#define FUNCTION
)";

constexpr std::string_view kShuffles = R"(#extension GL_KHR_shader_subgroup_shuffle : require
#define SHUFFLE subgroupShuffleXor
)";

constexpr std::string_view kOnGpus = R"(#define UNROLL [[unroll]]
#define as_f32 uintBitsToFloat
#define as_f64 uint64BitsToDouble
#define to_f32 float
#define to_f64 double
)";

// lavapipe compiles slowly, and has no registers to gain from unrolling. It also takes x * 0 and
// 0 / x for 0 wherever it can tell the zero, so every float passes through an unknown number.
constexpr std::string_view kOnCpus = R"(#define UNROLL [[dont_unroll]]
#define HIDDEN_ZERO (gl_NumWorkGroups.y - 1u)
#define as_f32(x) uintBitsToFloat((x) ^ HIDDEN_ZERO)
#define as_f64(x) uint64BitsToDouble((x) ^ u64(HIDDEN_ZERO))
#define to_f32(x) as_f32(bits_f32(float(x)))
#define to_f64(x) as_f64(bits_f64(double(x)))
)";

std::string entry(std::string_view shared, int inline_words) {
  const bool is_inline = inline_words > 0;
  return text("layout(push_constant) uniform Arguments { u32 first_workgroup; u32 items; ",
              is_inline ? text("u64 words[", inline_words, "];") : "Table table;",
              " } arguments;\n", "#define TABLE(i) arguments.", is_inline ? "" : "table.",
              "words[i]\n", shared, "layout(local_size_x = ", kWorkgroup, ") in;\nvoid main() {\n");
}

/// GLSL's preprocessor cannot paste a suffix onto a number, so U64 is no macro.
std::string with_suffixes(std::string_view source) {
  constexpr std::string_view kMacro = "U64(";
  std::string result;
  for (size_t at = 0; (at = source.find(kMacro)) != std::string_view::npos;) {
    const size_t digits = at + kMacro.size();
    const size_t end = source.find(')', digits);
    result += text(source.substr(0, at), source.substr(digits, end - digits), "ul");
    source.remove_prefix(end + 1);
  }
  return result.append(source);
}

}  // namespace

Source glsl(const Program& program, const Target& target) {
  const std::string prelude = text("#version 460\n", target.subgroup > 1 ? kShuffles : "", kPrelude,
                                   target.is_cpu ? kOnCpus : kOnGpus);
  Source source = print(program, {.prelude = prelude,
                                  .entry = entry,
                                  .max_inline_words = (target.push_bytes - kHeaderBytes) / 8,
                                  .native = [](const Graph&, const Node&) { return Helper(); },
                                  .flaws = target.flaws,
                                  .subgroup = target.subgroup,
                                  .prefetches_by_loading = true});
  source.text = with_suffixes(source.text);
  return source;
}

std::string emit(const Program& program, std::string_view target) {
  if (!target.empty()) {
    throw ValueError(text("vulkan: target is '", target, "', but one source serves every GPU"));
  }
  return glsl(program, {}).text;
}

}  // namespace lanewise::vulkan
