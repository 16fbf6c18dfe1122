// lanewise's own operations under the verifier, on any device: what `lanewise verify` runs.
//
//   auto reports = verify::run_cases({"cast/float32/float16", Device("cuda")}, verify::quick());
//   std::cout << verify::to_table(reports);
#pragma once

#include "lanewise/device.h"
#include "lanewise/verify.h"

namespace lanewise::verify {

struct Selection {
  /// Takes the cases whose names contain it, where * and ? are wildcards. None is an error.
  std::string pattern{};
  Device device{};
  /// The device's own conversions, uncorrected, in place of all other cases.
  bool native = false;
};

std::vector<std::string> case_names(const Selection& selection);

/// Every special value, exponent and tie, and a thin sample of the rest.
Options quick();

/// A report for each case. Unless it is thinned, a cast of a 32-bit source is judged by its digest.
/// An exception from `options.progress` stops the work.
std::vector<Report> run_cases(const Selection& selection, const Options& options = {});

/// The new text of src/catalogue/pinned.inc: the digests of the functions' results on the CPU.
/// Cases that do not match the pattern keep theirs.
std::string regenerate_pinned(std::string_view pattern = "", const Progress& progress = {});

}  // namespace lanewise::verify
