#include "tools/catalogue/jobs.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <numeric>

#include "core/backend.h"
#include "core/nibbles.h"
#include "tools/verify/thread_pool.h"

namespace lanewise::verify {
namespace {

/// Ends a job after another has failed.
struct Stopped : std::exception {};

class Scheduler {
 public:
  Scheduler(std::span<const Job> jobs, const Options& options)
      : jobs_(jobs), options_(options), reports_(jobs.size()) {
    for (const Job& job : jobs) total_ += static_cast<uint64_t>(job.cost);
  }

  void run() {
    run_short_jobs();
    for (size_t k = 0; k < jobs_.size(); ++k) {
      if (jobs_[k].compile) run_job(k, options_, true);
    }
    tell_progress();
  }

  std::vector<Report> finished() const {
    std::vector<Report> all;
    for (const auto& reports : reports_) all.insert(all.end(), reports.begin(), reports.end());
    return all;
  }

 private:
  void run_short_jobs() {
    constexpr size_t kLeastMemory = 1 << 20;
    std::vector<size_t> order(jobs_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t k) { return jobs_[k].cost; });

    ThreadPool pool(options_.threads);
    const size_t workers = std::max<size_t>(
        1, std::min({pool.size(), order.size(), options_.memory_limit / kLeastMemory}));
    Options share = options_;
    share.threads = static_cast<int>(pool.size() / workers);
    share.memory_limit /= workers;

    std::atomic<size_t> next = 0;
    pool.split(pool.size(), [&](size_t worker, uint64_t, uint64_t) {
      try {
        for (size_t at = 0; worker < workers && !stopped_ && (at = next++) < order.size();) {
          const Job& job = jobs_[order[at]];
          job.compile ? job.compile() : run_job(order[at], share, worker == 0);
          if (worker == 0) tell_progress();
        }
      } catch (const Stopped&) {
        return;
      } catch (...) {
        stopped_ = true;
        throw;
      }
    });
  }

  void run_job(size_t k, Options options, bool is_calling_thread) {
    uint64_t counted = 0;
    const auto advance = [&](double part) {
      const auto reached = std::max(counted, static_cast<uint64_t>(jobs_[k].cost * part));
      done_ += reached - std::exchange(counted, reached);
    };
    options.progress = [&](uint64_t done, uint64_t total) {
      if (stopped_) throw Stopped();
      advance(static_cast<double>(done) / static_cast<double>(total));
      if (is_calling_thread) tell_progress();
    };
    reports_[k] = jobs_[k].run(options);
    advance(1);
  }

  void tell_progress() const {
    if (options_.progress) options_.progress(done_, total_);
  }

  std::span<const Job> jobs_;
  const Options& options_;
  std::vector<std::vector<Report>> reports_;
  uint64_t total_ = 0;
  std::atomic<uint64_t> done_ = 0;
  std::atomic<bool> stopped_ = false;
};

/// A batch's arrays as a device sees them. The first batch is the largest.
class Mirror {
 public:
  explicit Mirror(Device device) : device_(device) {}

  Tensor of(size_t slot, const void* host, DType dtype, size_t count) {
    const Shape shape{static_cast<int64_t>(count)};
    if (is_shared(dtype)) return {const_cast<void*>(host), dtype, shape};
    if (!memory_.contains(slot)) memory_[slot] = Tensor::empty(shape, dtype, device_);
    return memory_[slot].as_strided(shape, {1});
  }

  void upload(const Tensor& to, const void* host) const {
    if (is_shared(to.dtype())) return;
    if (!is_nibble(to.dtype())) return runtime(device_).upload(to.data(), host, bytes(to), {});
    std::vector<uint8_t> packed(bytes(to));
    pack_nibbles(static_cast<const uint8_t*>(host), packed.data(), to.size());
    runtime(device_).upload(to.data(), packed.data(), packed.size(), {});
  }
  void download(void* host, const Tensor& from) const {
    if (is_shared(from.dtype())) return;
    if (!is_nibble(from.dtype()))
      return runtime(device_).download(host, from.data(), bytes(from), {});
    std::vector<uint8_t> packed(bytes(from));
    runtime(device_).download(packed.data(), from.data(), packed.size(), {});
    unpack_nibbles(packed.data(), static_cast<uint8_t*>(host), from.size());
  }

 private:
  static size_t bytes(const Tensor& tensor) { return byte_end(tensor.size(), tensor.dtype()); }
  /// The verifier's arrays give each nibble a byte.
  bool is_shared(DType dtype) const { return device_.is_host() && !is_nibble(dtype); }

  Device device_;
  std::map<size_t, Tensor> memory_;
};

}  // namespace

void run_jobs(std::span<const Job> jobs, const Options& options, std::vector<Report>& reports) {
  Scheduler scheduler(jobs, options);
  try {
    scheduler.run();
  } catch (...) {
    reports = scheduler.finished();
    throw;
  }
  reports = scheduler.finished();
}

Operation traced(const Body& body) {
  const Kernel kernel({"verify", {"x"}, {}, [=](std::span<const Value> x) { return body(x[0]); }});
  return [=](std::span<const Tensor> in, std::span<const Tensor> out) {
    kernel(std::array{Argument(in[0])}, std::vector<Tensors>(out.begin(), out.end()));
  };
}

std::vector<Report> run_on(Device device, std::span<const Sweep> sweeps, const Operation& operation,
                           const Options& options) {
  Mirror mirror(device);
  const auto launch = [&](std::span<const Batch> batches) {
    std::vector<Tensor> in;
    std::vector<Tensor> out;
    const size_t count = batches[0].count;
    for (const Range& operand : sweeps[0].operands) {
      const void* host = in.empty() ? batches[0].x : batches[0].y;
      in.push_back(mirror.of(in.size(), host, operand.type, count));
      mirror.upload(in.back(), host);
    }
    for (size_t k = 0; k < sweeps.size(); ++k) {
      out.push_back(mirror.of(in.size() + k, batches[k].results, sweeps[k].result, count));
    }
    operation(in, out);
    for (size_t k = 0; k < sweeps.size(); ++k) mirror.download(batches[k].results, out[k]);
  };
  return run_together(sweeps, launch, options);
}

void add_sweeps(Catalogue& catalogue, const std::vector<Sweep>& sweeps, const Operation& operation,
                bool sampled) {
  constexpr double kEachInput = 100;
  constexpr double kEdges = 1e5;
  if (sweeps.empty()) return;
  int bits = 0;
  for (const Range& operand : sweeps[0].operands) bits += 8 * size_of(operand.type);
  const auto samples = static_cast<double>(std::max<uint64_t>(catalogue.options.samples, 1));
  const int most_bits = sweeps[0].operands.size() == 1 ? 32 : 16;
  const double inputs = bits > most_bits ? samples : std::ldexp(1.0, bits);
  // Small sources are never worth thinning.
  double fraction = bits <= 16 ? 1 : catalogue.options.fraction;
  if (sampled && bits == 32) fraction *= samples / inputs;

  const auto run = [=, device = catalogue.selection.device](Options options) {
    options.fraction = fraction;
    return run_on(device, sweeps, operation, options);
  };
  const double checks = std::min(inputs, kEdges + inputs * fraction);
  Job job{{}, kEachInput * checks * static_cast<double>(sweeps.size()), run};
  for (const Sweep& sweep : sweeps) job.names.push_back(sweep.name);
  catalogue.jobs.push_back(std::move(job));
}

}  // namespace lanewise::verify
