// Runs a sweep a batch at a time: make the inputs, launch, check.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <stdexcept>

#include "verify/float_mode.h"
#include "verify/inputs.h"
#include "verify/thread_pool.h"

namespace lanewise::verify {
namespace {

// Results start as this pattern, so that one the kernel never wrote shows.
constexpr Bits kUnwritten = 0xA5A5A5A5A5A5A5A5;

class Buffer {
 public:
  Buffer(DType type, size_t count) : type_(type), words_((count * size_of(type) + 7) / 8) {}

  void* data() { return words_.empty() ? nullptr : words_.data(); }
  Element get(size_t index) const { return {type_, load(words_.data(), type_, index)}; }
  void set(size_t index, Bits bits) { store(words_.data(), type_, index, bits); }

 private:
  DType type_;
  std::vector<uint64_t> words_;
};

InputClass classify(Element operand) {
  const Format& format = format_of(operand.type);
  if (format.is_nan(operand.bits)) return InputClass::NaN;
  if (format.is_infinite(operand.bits)) return InputClass::OutOfRange;
  return format.is_subnormal(operand.bits) ? InputClass::Subnormal : InputClass::Ordinary;
}

InputClass classify(Real exact, DType type) {
  if (type == DType::Bool) return InputClass::Ordinary;
  const Limits& limits = limits_of(type);
  if (!(limits.lowest <= exact && exact <= limits.largest)) return InputClass::OutOfRange;
  const bool tiny = is_float(type) && exact != 0 && std::abs(exact) < limits.smallest_normal;
  return tiny ? InputClass::Subnormal : InputClass::Ordinary;
}

bool is_worse(const Verdict& verdict, const std::optional<Observation>& worst) {
  return verdict.error > (worst ? worst->verdict.error : 0);
}

class Runner {
 public:
  Runner(const Sweep& sweep, const Options& options, const Inputs& inputs, size_t batch_size)
      : sweep_(sweep),
        options_(options),
        inputs_(inputs),
        paired_(sweep.operands.size() == 2),
        x_(sweep.operands.front().type, batch_size),
        y_(sweep.operands.back().type, paired_ ? batch_size : 0),
        results_(sweep.result, batch_size),
        pool_(options.threads) {}

  void run_batch(uint64_t first, size_t count, Report& report) {
    pool_.split(count, [&](size_t, size_t begin, size_t end) { fill(first, begin, end); });
    sweep_.launch({x_.data(), y_.data(), results_.data(), count});
    std::vector<Report> parts(pool_.size());
    pool_.split(count,
                [&](size_t part, size_t begin, size_t end) { parts[part] = check(begin, end); });
    for (const Report& part : parts) merge(part, report);
  }

 private:
  void fill(uint64_t first, size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const Operands operands = inputs_[first + i];
      x_.set(i, operands.x);
      if (paired_) y_.set(i, operands.y);
      results_.set(i, kUnwritten);
    }
  }

  Report check(size_t begin, size_t end) const {
    Report report;
    for (size_t i = begin; i < end; ++i) {
      const Sample sample{x_.get(i), paired_ ? y_.get(i) : Element{}, i};
      const Element result = results_.get(i);
      const Expected expected = sweep_.reference(sample);
      if (expected.rounded.type != sweep_.result) throw wrong_type(expected.rounded.type);
      const Verdict verdict = sweep_.validator(sample, result, expected);

      const InputClass input_class = std::min(
          {classify(sample.x), classify(sample.y), classify(expected.exact, sweep_.result)});
      Tally& tally = report.by_class[static_cast<int>(input_class)];
      ++tally.checked;
      tally.mismatches += !verdict.passed;

      auto observation = [&] {
        const auto operands = paired_ ? std::vector{sample.x, sample.y} : std::vector{sample.x};
        return Observation{operands, result, expected.rounded, verdict};
      };
      std::optional<Observation>& worst = report.worst[static_cast<int>(verdict.metric)];
      if (is_worse(verdict, worst)) worst = observation();
      if (!verdict.passed && has_room(report)) report.failures.push_back(observation());
    }
    return report;
  }

  void merge(const Report& part, Report& report) const {
    for (int i = 0; i < kInputClassCount; ++i) {
      report.by_class[i].checked += part.by_class[i].checked;
      report.by_class[i].mismatches += part.by_class[i].mismatches;
    }
    for (int i = 0; i < kMetricCount; ++i) {
      const std::optional<Observation>& worst = part.worst[i];
      if (worst && is_worse(worst->verdict, report.worst[i])) report.worst[i] = worst;
    }
    for (const Observation& failure : part.failures) {
      if (has_room(report)) report.failures.push_back(failure);
    }
  }

  bool has_room(const Report& report) const {
    return report.failures.size() < options_.failures_kept;
  }

  std::invalid_argument wrong_type(DType found) const {
    return std::invalid_argument(
        "verify: the reference gives " + std::string(lanewise::name(found)) +
        ", but the sweep's result is " + std::string(lanewise::name(sweep_.result)));
  }

  const Sweep& sweep_;
  const Options& options_;
  const Inputs& inputs_;
  const bool paired_;
  Buffer x_, y_, results_;
  ThreadPool pool_;
};

size_t elements_within(size_t memory_limit, const Sweep& sweep) {
  size_t bytes = size_of(sweep.result);
  for (const Range& operand : sweep.operands) bytes += size_of(operand.type);
  if (memory_limit < bytes) {
    throw std::invalid_argument("verify: memory_limit is " + std::to_string(memory_limit) +
                                " bytes, but one element needs " + std::to_string(bytes));
  }
  return memory_limit / bytes;
}

Inputs inputs_of(const Sweep& sweep, const Options& options) {
  const DefaultFloatMode mode;
  return Inputs(sweep.operands, options);
}

}  // namespace

Report run(const Sweep& sweep, const Options& options) {
  if (!sweep.launch || !sweep.reference || !sweep.validator) {
    throw std::invalid_argument("verify: a sweep needs a launch, a reference and a validator");
  }
  const auto start = std::chrono::steady_clock::now();
  const Inputs inputs = inputs_of(sweep, options);
  const uint64_t total = inputs.size();
  const size_t batch_size = std::min<uint64_t>(total, elements_within(options.memory_limit, sweep));
  Runner runner(sweep, options, inputs, batch_size);

  Report report;
  report.name = sweep.name;
  report.coverage = inputs.coverage();
  for (uint64_t done = 0; done < total;) {
    const size_t count = std::min<uint64_t>(batch_size, total - done);
    runner.run_batch(done, count, report);
    done += count;
    if (options.progress) options.progress(done, total);
  }
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

}  // namespace lanewise::verify
