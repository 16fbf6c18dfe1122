#include "backends/cuda/instructions.h"

#include "codegen/expression.h"
#include "core/text.h"
#include "ir/lower.h"
#include "ir/machine_type.h"

namespace lanewise::cuda {
namespace {

std::string ptx_type(DType type) {
  if (type == DType::BFloat16) return "bf16";
  return text(is_float(type) ? "f" : is_signed(type) ? "s" : "u", 8 * size_of(type));
}

/// The C type and the constraint of the register that holds a dtype in PTX.
std::pair<std::string_view, std::string_view> ptx_register(DType type) {
  if (size_of(type) == 2 && is_float(type)) return {"u16", "h"};
  if (size_of(type) == 8) return {type_name(type), is_float(type) ? "d" : "l"};
  return {type_name(type), type == DType::Float32 ? "f" : "r"};
}

/// Statements that convert `x` and return the result, by one cvt instruction.
std::string by_cvt(const CastSpec& spec) {
  constexpr std::array kModes{".rn", ".rz", ".rp", ".rm"};
  const std::string mode =
      is_exact(spec.from, spec.to) && is_float(spec.from)
          ? ""
          : text(kModes.at(static_cast<int>(spec.rounding)), is_float(spec.to) ? "" : "i");
  const auto [result, result_constraint] = ptx_register(spec.to);
  const auto [source, source_constraint] = ptx_register(spec.from);
  return text(result, " y; asm(\"cvt", mode, ".", ptx_type(spec.to), ".", ptx_type(spec.from),
              " %0, %1;\" : \"=", result_constraint, "\"(y) : \"", source_constraint, "\"((",
              source, ")x)); return y",
              is_narrow(spec.to) ? text(" & ", element_mask(spec.to), "u;") : ";");
}

/// The instructions that convert a pair run four times as fast as those for one value.
bool has_pairs(const CastSpec& spec, int architecture) {
  return spec.from == DType::Float32 && is_float(spec.to) && size_of(spec.to) == 2 &&
         architecture >= 80 &&
         (spec.rounding == Rounding::NearestEven || spec.rounding == Rounding::TowardZero);
}

/// Statements that leave both results in `y`.
std::string by_pair(const CastSpec& spec, std::string_view low, std::string_view high) {
  return text("u32 y; asm(\"cvt.", spec.rounding == Rounding::NearestEven ? "rn." : "rz.",
              ptx_type(spec.to), "x2.f32 %0, %1, %2;\" : \"=r\"(y) : \"f\"(", high, "), \"f\"(",
              low, "));");
}

std::string float8_cvt(DType to) {
  return text("cvt.rn.satfinite.", to == DType::Float8E4M3FN ? "e4m3" : "e5m2", "x2.f32");
}

/// The hardware always saturates. The code after the largest finite one is the overflow's; as one
/// block of PTX, stepping to it takes two instructions rather than four.
std::string to_float8(const CastSpec& spec) {
  const bool e4m3 = spec.to == DType::Float8E4M3FN;
  const std::string overflow =
      text(" .reg .pred p; .reg .f32 a; abs.f32 a, %1; setp.",
           e4m3 ? "gt.f32 p, a, 464.0" : "ge.f32 p, a, 61440.0", "; @p add.u32 %0, %0, 1;");
  // NVRTC 12.6 crashes on the mov. Elsewhere the cvt would cost an instruction more.
  constexpr std::string_view kWiden = R"(
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 6
" cvt.u32.u16 %0, h;"
#else
" mov.b32 %0, {h, 0};"
#endif
)";
  return text("u32 y; asm(\"{ .reg .b16 h; ", float8_cvt(spec.to), " h, 0f00000000, %1;\"", kWiden,
              "\"", spec.saturate ? "" : overflow, " }\" : \"=r\"(y) : \"f\"(x)); return y;");
}

std::string from_float8(DType from) {
  return text(
      from == DType::Float8E5M2
          ? "u32 wide = x << 8; "
          : "u32 wide; asm(\"cvt.rn.f16x2.e4m3x2 %0, %1;\" : \"=r\"(wide) : \"h\"((u16)x)); ",
      "f32 y; asm(\"cvt.f32.f16 %0, %1;\" : \"=f\"(y) : \"h\"((u16)wide)); return y;");
}

/// The hardware's conversion where it gives our answer for every input; or nothing.
std::string conversion(const CastSpec& spec, int architecture) {
  const auto is_one_of = [](DType type, auto... choices) { return ((type == choices) || ...); };
  const auto is_float8 = [&](DType type) {
    return architecture >= 89 && is_one_of(type, DType::Float8E4M3FN, DType::Float8E5M2);
  };
  const bool nearest = spec.rounding == Rounding::NearestEven;
  if (spec.from == DType::Float32 && is_float8(spec.to) && nearest) return to_float8(spec);
  if (spec.saturate || spec.rounding == Rounding::Stochastic || spec.from == spec.to) return "";
  if (is_float8(spec.from)) return spec.to == DType::Float32 ? from_float8(spec.from) : "";
  if (spec.from == DType::Float16) return spec.to == DType::Float32 ? by_cvt(spec) : "";
  if (is_narrow(spec.from)) return "";

  if (has_pairs(spec, architecture))
    return by_pair(spec, "x", "0.0f") + " __builtin_assume(y < 65536u); return y;";
  // NaN gives 0 only from float32 to at most 32 bits.
  if (is_integer(spec.to))
    return spec.from == DType::Float32 && size_of(spec.to) <= 4 ? by_cvt(spec) : "";
  if (spec.to == DType::Float16) return is_float(spec.from) ? by_cvt(spec) : "";
  return is_narrow(spec.to) || nearest || is_exact(spec.from, spec.to) ? "" : by_cvt(spec);
}

/// The one instruction for a cast, whatever it makes of NaN; or nothing.
std::string instruction(const CastSpec& spec, int architecture) {
  if (spec.rounding == Rounding::Stochastic || spec.from == spec.to) return "";
  if (is_float(spec.to) && size_of(spec.to) == 1) {
    return spec.saturate ? conversion(spec, architecture) : "";
  }
  const auto has = [&](DType type) {
    if (type == DType::BFloat16) return architecture >= 90;
    return is_integer(type) || (is_float(type) && size_of(type) > 1);
  };
  const bool has_float = is_float(spec.from) || is_float(spec.to);
  const bool ignores_mode = is_exact(spec.from, spec.to) && spec.rounding != Rounding::NearestEven;
  return has(spec.from) && has(spec.to) && has_float && !spec.saturate && !ignores_mode
             ? by_cvt(spec)
             : "";
}

Helper function(std::string_view result, const std::string& name, std::string_view parameters,
                std::string_view body) {
  return {name, text("FUNCTION ", result, " ", name, "(", parameters, ") { ", body, " }\n")};
}

std::string name_of(const CastSpec& spec) {
  return text(spec.from, "_to_", spec.to, "_", name(spec.rounding),
              spec.saturate ? "_saturate" : "");
}

/// Two of Newton's steps round correctly. The last is written so that a zero keeps its sign, and
/// fminf drops the NaN that an infinity leaves over.
constexpr std::string_view kModerateQuotient = R"(
  f32 inverse; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
  inverse = fma_f32(inverse, fma_f32(-divisor, inverse, 1.0f), inverse);
  f32 rough = x * inverse;
  return fma_f32(-inverse, fminf(fma_f32(divisor, rough, -x), 1e38f), rough);
)";

Helper division(const Graph& graph, const Node& node) {
  if (node.type != DType::Float32) return {};
  if (node.imm == kModerate)
    return function("f32", "moderate_quotient", "f32 x, f32 divisor", kModerateQuotient);
  if (!graph.is_constant(node.in[0], to_bits(1.0F))) return {};
  return function("f32", "inverse_f32", "f32, f32 x", "return __frcp_rn(x);");
}

bool is_to_nearest_e2m1(const CastSpec& spec) {
  return spec.from == DType::Float32 && spec.to == DType::Float4E2M1FN &&
         spec.rounding == Rounding::NearestEven;
}

/// Statements that return the codes of the array `x`. A magnitude's code is the sum of three ramps,
/// each rounded by the 2^23 that it is added to; those are taken off together. Saturation is free,
/// and turns NaN into 0. The product turns any NaN positive.
std::string to_e2m1(int count) {
  return text(R"(
  u32 codes = 0, offsets = 0, signs = 0;
  UNROLL for (int j = )",
              count - 1, R"(; j >= 0; --j) {
    f32 half; asm("mul.rn.f32 %0, %1, 0.5;" : "=f"(half) : "f"(x[j]));
    f32 code = fma_f32(__saturatef(fabsf(half)), 4.0f, 8388608.0f);
    code = fma_f32(__saturatef(fabsf(half) - 1.0f), 2.0f, code) + __saturatef(fabsf(half) - 2.0f);
    codes = codes * 16 + bits_f32(code);
    offsets = offsets * 16 + bits_f32(8388608.0f);
    signs = __funnelshift_l(bits_f32(half), signs, 4);
  }
  return (codes - offsets) | (signs & 0x88888888u);
)");
}

/// Statements that return a word of results from the array `x`; or nothing.
std::string word_of_casts(const CastSpec& spec, int architecture) {
  if (is_to_nearest_e2m1(spec)) return to_e2m1(8);
  if (spec.from != DType::Float32 || conversion(spec, architecture).empty()) return "";
  if (has_pairs(spec, architecture)) return by_pair(spec, "x[0]", "x[1]") + " return y;";
  if (!is_float(spec.to) || size_of(spec.to) != 1 || !spec.saturate) return "";
  const std::string cvt = float8_cvt(spec.to);
  return text("u32 y; asm(\"{ .reg .b16 l, h; ", cvt, " l, %2, %1; ", cvt,
              " h, %4, %3; mov.b32 %0, {l, h}; }\" : \"=r\"(y) : \"f\"(x[0]), \"f\"(x[1]), "
              "\"f\"(x[2]), \"f\"(x[3])); return y;");
}

}  // namespace

Helper word_of(const Graph& graph, const Node& node, int bits, int architecture) {
  if (node.op == Op::Shr && node.type == DType::UInt32 && bits >= 8 &&
      graph.is_constant(node.in[1], 32 - bits)) {
    return function("u32", text("top_", bits, "_bits"), "const u32* x",
                    bits == 16 ? "return __byte_perm(x[0], x[1], 0x7632);"
                               : "return __byte_perm(__byte_perm(x[0], x[1], 0x73), "
                                 "__byte_perm(x[2], x[3], 0x73), 0x5410);");
  }
  if (node.op != Op::Cast || (node.imm & kUncorrected) != 0) return {};
  const CastSpec spec = cast_spec(graph, node);
  const std::string body = word_of_casts(spec, architecture);
  if (body.empty() || bits != detail::facts_of(spec.to).bits) return {};
  return function("u32", name_of(spec) + "_word", "const f32* x", body);
}

Helper native(const Graph& graph, const Node& node, int architecture) {
  if (node.op == Op::Div) return division(graph, node);
  if (node.op != Op::Cast) return {};
  const CastSpec spec = cast_spec(graph, node);
  if (is_to_nearest_e2m1(spec))
    return function("u32", name_of(spec), "f32 one", "const f32* x = &one;" + to_e2m1(1));
  const std::string body = (node.imm & kUncorrected) != 0 ? instruction(spec, architecture)
                                                          : conversion(spec, architecture);
  if (body.empty()) return {};
  return function(type_name(spec.to), name_of(spec), text(type_name(spec.from), " x"), body);
}

bool converts(const CastSpec& spec, bool uncorrected, int architecture) {
  return !(uncorrected ? instruction(spec, architecture) : conversion(spec, architecture)).empty();
}

}  // namespace lanewise::cuda
