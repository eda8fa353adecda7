// For libFuzzer: see ./dev fuzz. A parser may throw cleave::Error and nothing else, and must read what Cleave writes.

#include <cleave/plan.h>

#include <cstdlib>
#include <map>

#include "frontend/config.h"
#include "frontend/inputs.h"
#include "graph/devices.h"
#include "support/text.h"
#include "views/views.h"

namespace cleave {
namespace {

void require(bool holds) {
  if (!holds) {
    std::abort();
  }
}

template <class Document>
void require_round_trip(const Document& document) {
  try {
    require(Document::from_json(document.to_json()).to_json() == document.to_json());
  } catch (const Error&) {
    std::abort();
  }
}

void try_size(std::string_view text) {
  require(parse_bytes(text) >= 0);
}

void try_shape(std::string_view text) {
  require_room(text, parse_shape(text));
}

void try_device(std::string_view text) {
  static_cast<void>(Devices({parse_device(text)}, "cpu"));
}

/// Examples and profiles are left out, as they would allocate what the text asks for, and open any file that it names.
void try_config(std::string_view text) {
  const Json json = parse_json(text, "config");
  if (!json.contains("methods") && !(json.contains("profile") && json["profile"].is_string())) {
    const Config config = parse_config(text);
    static_cast<void>(Devices(config.devices, "cpu", MemoryModel::kPeak, config.in_flight));
  }
}

void try_plan(std::string_view text) {
  const Plan plan = Plan::from_json(text);
  require_round_trip(plan);
  static_cast<void>(format_plan(plan, /*in_colour=*/false) + plan.to_html() + plan.to_dot() + plan.to_trace() +
                    explain(plan, {}).text + diff(plan, plan).text);
}

void try_profile(std::string_view text) {
  require_round_trip(Profile::from_json(text));
}

}  // namespace
}  // namespace cleave

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace cleave;
  static const std::map<std::string, void (*)(std::string_view)> kParsers{
      {"size", try_size},     {"shape", try_shape}, {"device", try_device},
      {"config", try_config}, {"plan", try_plan},   {"profile", try_profile}};
  static const char* const kName = std::getenv("CLEAVE_PARSER");
  try {
    kParsers.at(kName == nullptr ? "plan" : kName)({data, size});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that is how a parser refuses.
  }
  return 0;
}
