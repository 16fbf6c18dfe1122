// The cases of casts and bit moves. The modes of one pair of types share a kernel.
#include <algorithm>

#include "codegen/flaws.h"
#include "core/backend.h"
#include "core/nibbles.h"
#include "ir/convert.h"
#include "ir/lower.h"
#include "lanewise/cast.h"
#include "tools/catalogue/digest.h"
#include "trace/trace.h"

namespace lanewise::verify {
namespace {

CastSpec spec_of(const Cast& cast) { return {cast.from, cast.to, cast.rounding, cast.saturate}; }

Value our_conversion(const Cast& wanted, Value x, Value noise) {
  return cast(x, wanted.to, wanted.rounding, wanted.saturate, noise);
}

/// Who does the work when a tensor is cast: found by lowering the graph that a user's call gives.
std::string implementation(const Cast& cast, const Runtime& device) {
  Graph graph;
  const Id x = from_memory(graph, graph.leaf(Op::Load, memory_type(cast.from)), cast.from);
  const Id noise = graph.leaf(Op::IndexLow, DType::UInt32);
  const Id y =
      to_memory(graph, convert(graph, x, cast.to, cast.rounding, cast.saturate, noise), cast.to);
  graph.add({Op::Store, graph[y].type, {y, kNone, kNone}, 1});
  if (!is_nibble(cast.from) && !is_nibble(cast.to)) graph = tabulate(graph);
  if (graph.contains(Op::Lookup)) return "table";

  const Flaws flaws = device.flaws() != nullptr ? *device.flaws() : Flaws();
  bool hardware = false;
  bool portable = false;
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op != Op::Cast) continue;
    const CastSpec step = cast_spec(graph, graph[id]);
    (is_plain(step, flaws) || device.converts(step, false) ? hardware : portable) = true;
  }
  return !hardware ? "portable" : portable ? "mixed" : "hardware";
}

/// What static_cast means in every back end's language. Out of range, each has its own answer.
bool is_static_cast(const Cast& cast) {
  if (size_of(cast.from) < 4 || size_of(cast.to) < 4 || cast.saturate) return false;
  const bool truncates = is_float(cast.from) && !is_float(cast.to);
  return cast.rounding == (truncates ? Rounding::TowardZero : Rounding::NearestEven);
}

bool has_instruction(const Cast& cast, const Runtime& device) {
  return cast.from != cast.to && (is_static_cast(cast) || device.converts(spec_of(cast), true));
}

Value native_conversion(const Cast& cast, Value x, Value /*noise*/) {
  Graph& graph = current_graph();
  const Id source = to_memory(graph, x.node(), cast.from);
  const uint64_t imm = cast_imm(cast.rounding, cast.saturate) | kUncorrected;
  const Id result = is_static_cast(cast)
                        ? graph.add(Op::Convert, cast.to, source)
                        : graph.add({Op::Cast, cast.to, {source, kNone, kNone}, imm});
  return {from_memory(graph, result, cast.to), cast.to, x.strength()};
}

/// Stochastic rounding comes last, since a kernel has lookup tables for only eight results.
std::vector<Cast> wanted_modes(const Catalogue& catalogue, DType from, DType to) {
  if (catalogue.selection.native && !(catalogue.computes(from) && catalogue.computes(to)))
    return {};
  std::vector<Cast> casts;
  for (int mode = 0; mode < 2 * kRoundingCount; ++mode) {
    const Cast cast{from, to, static_cast<Rounding>(mode / 2), mode % 2 != 0};
    const Selection& selection = catalogue.selection;
    if (selection.native && !has_instruction(cast, runtime(selection.device))) continue;
    if (catalogue.wants(name(cast))) casts.push_back(cast);
  }
  return casts;
}

void add_modes(Catalogue& catalogue, const std::vector<Cast>& casts) {
  const Device device = catalogue.selection.device;
  const bool native = catalogue.selection.native;
  const Conversion convert = native ? native_conversion : our_conversion;
  if (size_of(casts[0].from) == 4 && catalogue.is_full()) {
    catalogue.jobs.push_back(digest_job(device, casts, convert));
  } else {
    std::vector<Sweep> sweeps;
    for (const Cast& cast : casts)
      sweeps.push_back(cast_sweep(cast, {}, NoiseIndex::PositionInBatch));
    add_sweeps(catalogue, sweeps, traced([=](Value x) {
                 std::vector<Value> results;
                 for (const Cast& cast : casts) results.push_back(convert(cast, x, {}));
                 return results;
               }));
  }
  Job& job = catalogue.jobs.back();
  job.run = [=, run = job.run](const Options& options) {
    std::vector<Report> reports = run(options);
    for (size_t k = 0; k < casts.size(); ++k) {
      reports[k].implementation = native ? "native" : implementation(casts[k], runtime(device));
    }
    return reports;
  };
}

/// A move keeps even a NaN's sign and payload.
Sweep strict(Sweep sweep) {
  sweep.validator = [](const Sample&, Element result, const Expected& expected) {
    return Verdict{result.bits == expected.rounded.bits};
  };
  return sweep;
}

void add_bitcasts(Catalogue& catalogue, DType from) {
  std::vector<Sweep> sweeps;
  for (const DType to : all_dtypes()) {
    if (size_of(to) != size_of(from) || to == DType::Bool || is_nibble(to)) continue;
    const Sweep sweep = strict(bitcast_sweep(from, to, {}));
    if (catalogue.wants(sweep.name)) sweeps.push_back(sweep);
  }
  const auto body = [=](Value x) {
    std::vector<Value> results;
    for (const Sweep& sweep : sweeps) results.push_back(bitcast(x, sweep.result));
    return results;
  };
  add_sweeps(catalogue, sweeps, traced(body), true);
}

}  // namespace

void add_casts(Catalogue& catalogue) {
  for (const DType from : all_dtypes()) {
    for (const DType to : all_dtypes()) {
      const std::vector<Cast> casts = wanted_modes(catalogue, from, to);
      if (!casts.empty()) add_modes(catalogue, casts);
    }
  }
}

void add_bit_moves(Catalogue& catalogue) {
  for (const DType from : all_dtypes()) {
    if (from != DType::Bool && !is_nibble(from)) add_bitcasts(catalogue, from);
  }
  const auto add = [&](const Sweep& sweep, const Operation& operation) {
    if (catalogue.wants(sweep.name)) add_sweeps(catalogue, {strict(sweep)}, operation);
  };
  add(join_words_sweep({}), [](auto in, auto out) { join_words(in[0], in[1], {.out = out[0]}); });
  add(split_words_sweep(&oracle::Words::high, {}),
      [](auto in, auto out) { split_words(in[0], out[0], {}); });
  add(split_words_sweep(&oracle::Words::low, {}),
      [](auto in, auto out) { split_words(in[0], {}, out[0]); });
}

}  // namespace lanewise::verify
