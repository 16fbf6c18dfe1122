#include "tools/catalogue/digest.h"

#include <algorithm>
#include <chrono>

#include "core/nibbles.h"
#include "ir/convert.h"
#include "tools/verify/format.h"
#include "trace/trace.h"

namespace lanewise::verify {
namespace {

/// `canonical_bits`, with the high half folded in.
Value folded_bits(Value result) {
  constexpr std::array kWords{DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64};
  const Format& format = format_of(result.dtype());
  if (is_nibble(format.type)) {  // which has no integer type to be bitcast to
    Graph& graph = current_graph();
    return cast(lanewise::value_of(to_word(graph, to_memory(graph, result.node(), format.type))),
                DType::UInt64);
  }
  const bool is_wide = size_of(format.type) == 8;
  const DType word = kWords[std::countr_zero<unsigned>(size_of(format.type))];
  Value bits = cast(bitcast(result, word), is_wide ? DType::UInt64 : DType::UInt32);
  if (format.specials == Specials::Ieee || format.specials == Specials::NanOnly) {
    const Bits last_number = format.largest + (format.specials == Specials::Ieee ? 1 : 0);
    bits = where((bits & (format.sign - 1)) > last_number, format.nan(), bits);
  }
  return is_wide ? bits ^ (bits >> 32) : cast(bits, DType::UInt64);
}

Kernel digest_kernel(const Body& body) {
  return Kernel({"digest", {"carrier"}, {"first"}, [=](std::span<const Value> arguments) {
                   const Value index =
                       cast(element_index(), DType::UInt32) + cast(arguments[1], DType::UInt32);
                   const Value weight = cast(weight_of(index), DType::UInt64);
                   std::vector<Value> results = body(index);
                   for (Value& result : results) result = sum(weight * folded_bits(result));
                   return results;
                 }});
}

/// `oracle::noise(0, 0, input)`.
Value noise_at(Value input) {
  Value state = 0;
  for (int word = 0; word < 4; ++word) state = mix(state, cast(0, DType::UInt32));
  return mix(state, input);
}

Body converting(const std::vector<Cast>& casts, const Conversion& convert) {
  return [=](Value input) {
    const Value noise = noise_at(bitcast(input, DType::UInt32));
    std::vector<Value> results;
    for (const Cast& cast : casts)
      results.push_back(convert(cast, bitcast(input, cast.from), noise));
    return results;
  };
}

/// Most faults show in a thin sweep. The rest are cornered by the digests of parts of the inputs.
std::optional<Report> find_failures(Device device, const Cast& cast, const Conversion& convert,
                                    Options options) {
  constexpr uint64_t kPart = 1 << 22;
  const Body body = converting({cast}, convert);
  const Operation operation = traced(body);
  const std::array sweep{cast_sweep(cast, {})};
  if (const Progress progress = options.progress) {
    options.progress = [=](uint64_t, uint64_t) { progress(1, 1); };
  }
  options.fraction = quick().fraction;
  Report report = run_on(device, sweep, operation, options)[0];

  const Digester digester(device, 1, body);
  options.fraction = 1;
  options.count = kPart;
  for (options.first = 0; report.passed() && options.first < kAllInputs; options.first += kPart) {
    const DigestOptions part{options.first, kPart, options.threads, options.progress};
    if (digester.sums(options.first, kPart) == compute_digests(std::array{cast}, part)) continue;
    report = run_on(device, sweep, operation, options)[0];
  }
  return report.passed() ? std::nullopt : std::optional(report);
}

}  // namespace

Value weight_of(Value index) {
  const Value hash = (index ^ (index >> 16)) * 0x85EBCA6BU;
  return ((hash ^ (hash >> 13)) * 0xC2B2AE35U) | 1;
}

Digester::Digester(Device device, size_t count, const Body& body)
    : device_(device), results_(count), kernel_(digest_kernel(body)) {}

std::vector<uint64_t> Digester::sums(uint64_t first, uint64_t count,
                                     const Progress& progress) const {
  // Short enough that progress is told, and an interrupt heard, about once a second.
  const uint64_t piece = device_.is_host() ? uint64_t{1} << 26 : uint64_t{1} << 29;
  const Tensor partial = Tensor::empty({static_cast<int64_t>(results_)}, DType::UInt64, device_);
  std::vector<Tensor> places;
  for (int64_t k = 0; k < partial.size(); ++k) places.push_back(partial.as_strided({}, {}, k));
  const std::vector<Tensors> out(places.begin(), places.end());
  // Nothing reads it: it only gives the call its length.
  const Tensor any = Tensor::empty({1}, DType::UInt32, device_);

  std::vector<uint64_t> totals(results_);
  for (uint64_t done = 0; done < count;) {
    const uint64_t length = std::min(piece, count - done);
    const Tensor carrier = any.as_strided({static_cast<int64_t>(length)}, {0});
    kernel_(std::array{Argument(carrier), Argument(first + done)}, out);
    const Tensor found = partial.to(Device());
    for (size_t k = 0; k < results_; ++k) totals[k] += static_cast<uint64_t*>(found.data())[k];
    done += length;
    if (progress) progress(done, count);
  }
  return totals;
}

Job Digester::job(std::vector<std::string> names, uint64_t count, const Judge& judge) const {
  const auto run = [=, *this](const Options& options) {
    const auto start = std::chrono::steady_clock::now();
    const std::vector<uint64_t> found = sums(0, count, options.progress);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    std::vector<Report> reports;
    for (size_t k = 0; k < results_; ++k) {
      reports.push_back(judge(k, found[k], options));
      reports.back().seconds += took.count() / static_cast<double>(results_);
    }
    return reports;
  };
  const double each_input = device_.is_host() ? 1 : 0.02;
  Job job{std::move(names), each_input * static_cast<double>(count * results_), run};
  if (count == kAllInputs) job.compile = [*this] { sums(0, 1 << 16); };
  return job;
}

Job digest_job(Device device, const std::vector<Cast>& casts, const Conversion& convert) {
  std::vector<std::string> names;
  for (const Cast& cast : casts) names.push_back(name(cast));
  const auto judge = [=](size_t k, uint64_t sum, const Options& options) {
    Report report = check_digest(casts[k], sum);
    if (report.passed()) return report;
    return find_failures(device, casts[k], convert, options).value_or(report);
  };
  return Digester(device, casts.size(), converting(casts, convert)).job(names, kAllInputs, judge);
}

}  // namespace lanewise::verify
