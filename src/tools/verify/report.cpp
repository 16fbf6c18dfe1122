// A report's totals, and reports as a table and as JSON.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "lanewise/verify.h"

namespace lanewise::verify {
namespace {

using Strings = std::vector<std::string>;

constexpr std::array kCoverageNames{"exhaustive", "thinned", "sampled"};
constexpr std::array kClassNames{"nan", "out_of_range", "subnormal", "ordinary"};
constexpr std::array kMetricNames{"bits", "ulp", "absolute", "relative"};

const char* name_of(Metric metric) {
  return kMetricNames[detail::index_of(metric, kMetricCount, "metric")];
}

const char* name_of(Coverage coverage) {
  return kCoverageNames[detail::index_of(coverage, kCoverageNames.size(), "coverage")];
}

/// Unlike printf, this ignores the locale.
template <class... Arguments>
std::string to_text(Arguments... arguments) {
  char text[64];
  return {text, std::to_chars(text, text + sizeof text, arguments...).ptr};
}

std::string hex(uint64_t bits, size_t bytes) {
  const std::string digits = to_text(bits, 16);
  return std::string("0x").append(2 * bytes - std::min(2 * bytes, digits.size()), '0') + digits;
}

std::string value_text(Element element) {
  const Real value = value_of(element);
  if (element.type == DType::Float64) return to_text(static_cast<double>(value));
  if (is_float(element.type))
    return to_text(static_cast<double>(value), std::chars_format::general, 9);
  return value < 0 ? to_text(static_cast<int64_t>(value)) : to_text(static_cast<uint64_t>(value));
}

std::string bits_text(Element element) { return hex(element.bits, size_of(element.type)); }

std::string join(const Strings& parts, std::string_view separator = ", ") {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text.append(i ? separator : "").append(parts[i]);
  return text;
}

// The table.

std::string describe(Element element) {
  return value_text(element) + " (" + bits_text(element) + ")";
}

std::string describe(const Verdict& verdict) {
  return to_text(verdict.error, std::chars_format::general, 3) + " " + name_of(verdict.metric);
}

Strings table_row(const Report& report) {
  Strings worst;
  for (const auto& observation : report.worst) {
    if (observation) worst.push_back(describe(observation->verdict));
  }
  return {report.name,
          report.implementation,
          report.digest ? "digest" : name_of(report.coverage),
          to_text(report.checked()),
          report.digest && !report.passed() ? "some" : to_text(report.mismatches()),
          join(worst),
          to_text(report.seconds, std::chars_format::fixed, 2),
          report.passed() ? "ok" : "FAILED"};
}

std::string align(const std::vector<Strings>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Strings& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (Strings row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) row[i].resize(widths[i], ' ');
    text += join(row, "  ") + "\n";
  }
  return text;
}

std::string explain_failure(const Report& report) {
  if (report.digest) {
    return report.name + ": digest " + hex(report.digest->result, 8) + ", expected " +
           hex(report.digest->expected, 8) + "\n";
  }
  Strings classes;
  for (int i = 0; i < kInputClassCount; ++i) {
    classes.push_back(to_text(report.by_class[i].mismatches) + " " + kClassNames[i]);
  }
  std::string text = report.name + ": mismatches by input: " + join(classes) + "\n";
  for (const Observation& failure : report.failures) {
    Strings operands;
    for (Element operand : failure.operands) operands.push_back(describe(operand));
    text.append("  ").append(join(operands)).append(" gave ").append(describe(failure.result));
    text.append(", expected ").append(describe(failure.expected));
    if (failure.verdict.error > 0) text.append(", error ").append(describe(failure.verdict));
    text += "\n";
  }
  return text;
}

// JSON. Values and bits are strings, since its numbers hold neither NaN nor 64 bits.

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      quoted.append("\\u").append(hex(c, 2), 2);
    } else {
      quoted += c;
    }
  }
  return quoted + "\"";
}

std::string array(const Strings& items) { return std::string("[").append(join(items)) + "]"; }

std::string object(const std::vector<std::pair<std::string_view, std::string>>& members) {
  Strings items;
  for (const auto& [key, value] : members) items.push_back(quote(key) + ": " + value);
  return std::string("{").append(join(items)) + "}";
}

std::string json(Element element) {
  return object({{"value", quote(value_text(element))}, {"bits", quote(bits_text(element))}});
}

std::string json(const Observation& observation) {
  Strings operands;
  for (Element operand : observation.operands) operands.push_back(json(operand));
  const Verdict& verdict = observation.verdict;
  return object({{"operands", array(operands)},
                 {"result", json(observation.result)},
                 {"expected", json(observation.expected)},
                 {"metric", quote(name_of(verdict.metric))},
                 {"error", std::isfinite(verdict.error) ? to_text(verdict.error) : "null"}});
}

std::string json(const DigestPair& digest) {
  return object(
      {{"result", quote(hex(digest.result, 8))}, {"expected", quote(hex(digest.expected, 8))}});
}

std::string json(const Report& report) {
  std::vector<std::pair<std::string_view, std::string>> classes;
  for (int i = 0; i < kInputClassCount; ++i) {
    const Tally& tally = report.by_class[i];
    classes.emplace_back(kClassNames[i], object({{"checked", to_text(tally.checked)},
                                                 {"mismatches", to_text(tally.mismatches)}}));
  }
  Strings worst, failures;
  for (const auto& observation : report.worst) {
    if (observation) worst.push_back(json(*observation));
  }
  for (const Observation& failure : report.failures) failures.push_back(json(failure));
  return object({{"name", quote(report.name)},
                 {"passed", report.passed() ? "true" : "false"},
                 {"implementation", quote(report.implementation)},
                 {"coverage", quote(name_of(report.coverage))},
                 {"checked", to_text(report.checked())},
                 {"mismatches", to_text(report.mismatches())},
                 {"by_class", object(classes)},
                 {"worst", array(worst)},
                 {"failures", array(failures)},
                 {"digest", report.digest ? json(*report.digest) : "null"},
                 {"seconds", to_text(report.seconds, std::chars_format::fixed, 3)}});
}

}  // namespace

uint64_t Report::checked() const {
  if (digest) return digest->inputs;
  uint64_t total = 0;
  for (const Tally& tally : by_class) total += tally.checked;
  return total;
}

uint64_t Report::mismatches() const {
  if (digest) return digest->result != digest->expected;
  uint64_t total = 0;
  for (const Tally& tally : by_class) total += tally.mismatches;
  return total;
}

bool Report::passed() const { return mismatches() == 0; }

std::string to_table(std::span<const Report> reports) {
  std::vector<Strings> rows{{"case", "implementation", "coverage", "checked", "mismatches",
                             "worst error", "seconds", "result"}};
  std::string explanations;
  for (const Report& report : reports) {
    rows.push_back(table_row(report));
    if (!report.passed()) explanations.append("\n").append(explain_failure(report));
  }
  return align(rows) + explanations;
}

std::string to_json(std::span<const Report> reports) {
  Strings lines;
  for (const Report& report : reports) lines.push_back(json(report));
  return std::string("[\n").append(join(lines, ",\n")) + "\n]\n";
}

}  // namespace lanewise::verify
