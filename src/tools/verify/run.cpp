// Runs a sweep a batch at a time: make the inputs, launch, check.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "tools/verify/float_mode.h"
#include "tools/verify/inputs.h"
#include "tools/verify/thread_pool.h"

namespace lanewise::verify {
namespace {

// Results start as these bytes, so that one the kernel never wrote shows.
constexpr int kUnwritten = 0xA5;
constexpr size_t kScreenedRun = 4096;

class Buffer {
 public:
  Buffer(DType type, size_t count) : type_(type), words_((count * size_of(type) + 7) / 8) {}

  void* at(size_t index) {
    return words_.empty() ? nullptr
                          : reinterpret_cast<char*>(words_.data()) + index * size_of(type_);
  }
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
  Runner(std::span<const Sweep> sweeps, const Options& options, const Inputs& inputs,
         size_t batch_size)
      : sweeps_(sweeps),
        options_(options),
        inputs_(inputs),
        paired_(sweeps[0].operands.size() == 2),
        x_(sweeps[0].operands.front().type, batch_size),
        y_(sweeps[0].operands.back().type, paired_ ? batch_size : 0),
        pool_(options.threads) {
    for (const Sweep& sweep : sweeps) results_.emplace_back(sweep.result, batch_size);
  }

  void run_batch(uint64_t first, size_t count, const JointLaunch& launch,
                 std::vector<Report>& reports) {
    pool_.split(count, [&](size_t, size_t begin, size_t end) { fill(first, begin, end); });
    std::vector<Batch> batches;
    for (size_t k = 0; k < sweeps_.size(); ++k) batches.push_back(batch(k, 0, count));
    launch(batches);
    for (size_t k = 0; k < sweeps_.size(); ++k) {
      std::vector<Report> parts(pool_.size());
      pool_.split(count, [&](size_t part, size_t begin, size_t end) {
        parts[part] = check(k, first, begin, end);
      });
      for (const Report& part : parts) merge(part, reports[k]);
    }
  }

 private:
  Batch batch(size_t sweep, size_t begin, size_t end) {
    return {x_.at(begin), y_.at(begin), results_[sweep].at(begin), end - begin};
  }

  void fill(uint64_t first, size_t begin, size_t end) {
    for (size_t k = 0; k < sweeps_.size(); ++k) {
      std::memset(results_[k].at(begin), kUnwritten, (end - begin) * size_of(sweeps_[k].result));
    }
    if (inputs_.counts_up() && size_of(sweeps_[0].operands[0].type) == 4) {
      auto* words = static_cast<uint32_t*>(x_.at(0));
      return std::iota(words + begin, words + end, static_cast<uint32_t>(first + begin));
    }
    for (size_t i = begin; i < end; ++i) {
      const Operands operands = inputs_[first + i];
      x_.set(i, operands.x);
      if (paired_) y_.set(i, operands.y);
    }
  }

  Report check(size_t sweep, uint64_t first, size_t begin, size_t end) {
    Report report;
    while (begin < end) {
      const size_t stop =
          std::min<size_t>(end, begin + kScreenedRun - (first + begin) % kScreenedRun);
      if (const std::optional<Report> passed = screened(sweep, begin, stop)) {
        merge(*passed, report);
      } else {
        for (size_t i = begin; i < stop; ++i) judge(sweep, i, report);
      }
      begin = stop;
    }
    return report;
  }

  std::optional<Report> screened(size_t sweep, size_t begin, size_t end) {
    const Screen& screen = sweeps_[sweep].screen;
    if (!screen || inputs_.coverage() != Coverage::Exhaustive) return {};
    const std::optional<Screening> screening = screen(batch(sweep, begin, end));
    if (!screening) return {};
    Report report;
    for (const size_t i : screening->deciding) judge(sweep, begin + i, report);
    if (!report.passed()) return {};
    for (int i = 0; i < kInputClassCount; ++i) report.by_class[i].checked = screening->counts[i];
    return report;
  }

  void judge(size_t k, size_t i, Report& report) const {
    const Sweep& sweep = sweeps_[k];
    const Sample sample{x_.get(i), paired_ ? y_.get(i) : Element{}, i};
    const Element result = results_[k].get(i);
    const Expected expected = sweep.reference(sample);
    if (expected.rounded.type != sweep.result)
      throw wrong_type(expected.rounded.type, sweep.result);
    const Verdict verdict = sweep.validator(sample, result, expected);

    const InputClass input_class =
        std::min({classify(sample.x), classify(sample.y), classify(expected.exact, sweep.result)});
    Tally& tally = report.by_class[static_cast<int>(input_class)];
    ++tally.checked;
    tally.mismatches += !verdict.passed;

    auto observation = [&] {
      const auto operands = paired_ ? std::vector{sample.x, sample.y} : std::vector{sample.x};
      return Observation{operands, result, expected.rounded, verdict};
    };
    std::optional<Observation>& worst =
        report.worst[detail::index_of(verdict.metric, kMetricCount, "metric")];
    if (is_worse(verdict, worst)) worst = observation();
    if (!verdict.passed && has_room(report)) report.failures.push_back(observation());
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

  static std::invalid_argument wrong_type(DType found, DType wanted) {
    return std::invalid_argument(
        "verify: the reference gives " + std::string(lanewise::name(found)) +
        ", but the sweep's result is " + std::string(lanewise::name(wanted)));
  }

  std::span<const Sweep> sweeps_;
  const Options& options_;
  const Inputs& inputs_;
  const bool paired_;
  Buffer x_, y_;
  std::vector<Buffer> results_;
  ThreadPool pool_;
};

size_t elements_within(size_t memory_limit, std::span<const Sweep> sweeps) {
  size_t bytes = 0;
  for (const Sweep& sweep : sweeps) bytes += size_of(sweep.result);
  for (const Range& operand : sweeps[0].operands) bytes += size_of(operand.type);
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

std::vector<Report> run_together(std::span<const Sweep> sweeps, const JointLaunch& launch,
                                 const Options& options) {
  if (sweeps.empty()) return {};
  for (const Sweep& sweep : sweeps) {
    if (!launch || !sweep.reference || !sweep.validator) {
      throw std::invalid_argument("verify: a sweep needs a launch, a reference and a validator");
    }
    if (&sweep != sweeps.data() && sweep.operands != sweeps[0].operands) {
      throw std::invalid_argument("verify: " + sweep.name + " and " + sweeps[0].name +
                                  " have different operands");
    }
  }
  const auto start = std::chrono::steady_clock::now();
  const Inputs inputs = inputs_of(sweeps[0], options);
  if (options.first >= inputs.size() || options.count == 0) {
    throw std::invalid_argument("verify: first and count leave none of the " +
                                std::to_string(inputs.size()) + " inputs");
  }
  const uint64_t total = std::min(options.count, inputs.size() - options.first);
  const size_t batch_size =
      std::min<uint64_t>(total, elements_within(options.memory_limit, sweeps));
  Runner runner(sweeps, options, inputs, batch_size);

  std::vector<Report> reports(sweeps.size());
  for (uint64_t done = 0; done < total;) {
    const size_t count = std::min<uint64_t>(batch_size, total - done);
    runner.run_batch(options.first + done, count, launch, reports);
    done += count;
    if (options.progress) options.progress(done, total);
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  const Coverage at_most = total < inputs.size() ? Coverage::Thinned : Coverage::Exhaustive;
  for (size_t k = 0; k < sweeps.size(); ++k) {
    reports[k].name = sweeps[k].name;
    reports[k].coverage = std::max(inputs.coverage(), at_most);
    reports[k].seconds = took.count() / static_cast<double>(sweeps.size());
  }
  return reports;
}

Report run(const Sweep& sweep, const Options& options) {
  const auto launch = [&](std::span<const Batch> batches) { sweep.launch(batches[0]); };
  return run_together({&sweep, 1}, sweep.launch ? JointLaunch(launch) : JointLaunch(), options)[0];
}

}  // namespace lanewise::verify
