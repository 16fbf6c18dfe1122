// Digests on a device: it makes the inputs and hashes the results, and no tensor is in memory.
#pragma once

#include "tools/catalogue/jobs.h"

namespace lanewise::verify {

inline constexpr uint64_t kAllInputs = uint64_t{1} << 32;

/// `digest_weight` of a uint32.
Value weight_of(Value index);

class Digester {
 public:
  /// The body takes a uint32 index, and gives `count` results.
  Digester(Device device, size_t count, const Body& body);

  /// For each result, the sum of `digest_term` over a run of indices.
  std::vector<uint64_t> sums(uint64_t first, uint64_t count, const Progress& progress = {}) const;

  /// The job that sums over `count` indices, and has each result's sum judged.
  using Judge = std::function<Report(size_t result, uint64_t sum, const Options& options)>;
  Job job(std::vector<std::string> names, uint64_t count, const Judge& judge) const;

 private:
  Device device_;
  size_t results_;
  Kernel kernel_;
};

/// A conversion to verify. It draws the noise of stochastic rounding from `noise`.
using Conversion = std::function<Value(const Cast& cast, Value x, Value noise)>;

/// The long job that holds casts of one 32-bit source to their stored digests. After a mismatch it
/// finds failing inputs.
Job digest_job(Device device, const std::vector<Cast>& casts, const Conversion& convert);

}  // namespace lanewise::verify
