#include <fnmatch.h>

#include <algorithm>

#include "codegen/flaws.h"
#include "core/backend.h"
#include "core/text.h"
#include "tools/catalogue/jobs.h"

namespace lanewise::verify {
namespace {

std::vector<Job> matching_jobs(const Selection& selection, const Options& options) {
  Catalogue catalogue{selection, options};
  add_casts(catalogue);
  if (!selection.native) {
    add_bit_moves(catalogue);
    add_functions(catalogue);
    add_pinned(catalogue);
    add_groups(catalogue);
    add_blocks(catalogue);
  }
  return std::move(catalogue.jobs);
}

/// The last name of each family stands for the thousands that there are.
std::string choices(Selection selection, const Options& options) {
  selection.pattern = "";
  std::vector<std::string> examples;
  for (const Job& job : matching_jobs(selection, options)) {
    const std::string& name = job.names[0];
    const std::string family = name.substr(0, name.find('/') + 1);
    if (!examples.empty() && !family.empty() && examples.back().starts_with(family)) {
      examples.pop_back();
    }
    examples.push_back(name);
  }
  return join(examples, "\n  ");
}

std::vector<Job> jobs_for(const Selection& selection, const Options& options) {
  runtime(selection.device);
  std::vector<Job> jobs = matching_jobs(selection, options);
  if (jobs.empty()) {
    throw ValueError(text("verify: '", selection.pattern, "' matches no case. Names look like:\n  ",
                          choices(selection, options)));
  }
  return jobs;
}

}  // namespace

bool Catalogue::wants(const std::string& name) const {
  return fnmatch(("*" + selection.pattern + "*").c_str(), name.c_str(), 0) == 0;
}

bool Catalogue::computes(DType type) const {
  const Flaws* const flaws = runtime(selection.device).flaws();
  return type != DType::Float64 || flaws == nullptr || flaws->has_float64;
}

bool Catalogue::can_run(const Call& call, DType type) const {
  const bool only_compares = call.function <= Function::Abs && call.function != Function::LeakyRelu;
  return only_compares || computes(type);
}

std::vector<std::string> case_names(const Selection& selection) {
  std::vector<std::string> names;
  for (const Job& job : jobs_for(selection, {})) {
    names.insert(names.end(), job.names.begin(), job.names.end());
  }
  return names;
}

Options quick() { return {.fraction = 0x1p-16, .samples = 1 << 30}; }

void run_cases_into(const Selection& selection, const Options& options,
                    std::vector<Report>& reports) {
  if (!(options.fraction > 0 && options.fraction <= 1)) {
    throw ValueError(
        text("verify: fraction is ", options.fraction, ", but must be above 0 and at most 1"));
  }
  run_jobs(jobs_for(selection, options), options, reports);
}

std::vector<Report> run_cases(const Selection& selection, const Options& options) {
  std::vector<Report> reports;
  run_cases_into(selection, options, reports);
  return reports;
}

}  // namespace lanewise::verify
