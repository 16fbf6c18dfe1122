// The catalogue's cases are grouped into jobs, each of which has one kernel.
#pragma once

#include "lanewise/catalogue.h"
#include "lanewise/kernel.h"

namespace lanewise::verify {

struct Job {
  std::vector<std::string> names;
  /// Rough nanoseconds of one core, for the order of the work and for its progress.
  double cost;
  std::function<std::vector<Report>(const Options&)> run;
  /// Only a long job has this. It compiles beside the short jobs, and later runs alone.
  std::function<void()> compile{};
};

/// Short jobs run side by side, since much of their time goes to compiling. If an exception ends
/// the work, `reports` still gets those of the jobs that had finished.
void run_jobs(std::span<const Job> jobs, const Options& options, std::vector<Report>& reports);

/// The public `run_cases`, with its reports given in that way.
void run_cases_into(const Selection& selection, const Options& options,
                    std::vector<Report>& reports);

/// Collects the jobs of a selection.
struct Catalogue {
  const Selection& selection;
  const Options& options;
  std::vector<Job> jobs{};

  bool wants(const std::string& name) const;
  /// A device may lack float64 arithmetic.
  bool computes(DType type) const;
  bool can_run(const Call& call, DType type) const;
  bool is_full() const { return options.fraction == 1; }
};

void add_casts(Catalogue& catalogue);
void add_bit_moves(Catalogue& catalogue);
void add_functions(Catalogue& catalogue);
void add_pinned(Catalogue& catalogue);
void add_groups(Catalogue& catalogue);
void add_blocks(Catalogue& catalogue);

/// Each function, with the scalars that the catalogue gives it.
std::vector<Call> all_calls();
/// `y` serves a function of two operands.
Value apply(const Call& call, Value x, Value y = {});

/// Calls lanewise on dense tensors: one for each operand, and one for each sweep's results.
using Operation = std::function<void(std::span<const Tensor> in, std::span<const Tensor> out)>;

/// A kernel of one operand with a result for each sweep.
using Body = std::function<std::vector<Value>(Value x)>;
Operation traced(const Body& body);

/// Runs sweeps of the same operands on a device, in one call for each batch.
std::vector<Report> run_on(Device device, std::span<const Sweep> sweeps, const Operation& operation,
                           const Options& options);

/// Adds such a job. `sampled` holds a 32-bit source to as many inputs as a 64-bit one.
void add_sweeps(Catalogue& catalogue, const std::vector<Sweep>& sweeps, const Operation& operation,
                bool sampled = false);

inline std::vector<DType> all_dtypes() {
  std::vector<DType> types(kDTypeCount);
  for (int i = 0; i < kDTypeCount; ++i) types[i] = static_cast<DType>(i);
  return types;
}

}  // namespace lanewise::verify
