#include "cli/views.h"

#include <unistd.h>

#include <cstdlib>

#include "api/storage.h"
#include "archive/module_file.h"
#include "cli/request.h"
#include "support/fail.h"
#include "support/files.h"
#include "support/progress.h"
#include "support/text.h"
#include "views/views.h"

namespace cleave::cli {
namespace {

bool takes_colour() {
  const char* refusal = std::getenv("NO_COLOR");
  return is_terminal(STDOUT_FILENO) && (refusal == nullptr || *refusal == '\0');
}

/// The plan in a plan file or a split module, or else a new one. A new one gets advice unless names were given.
Plan plan_to_explain(Options options) {
  const bool plans =
      !options.devices.empty() || !options.config.empty() || !options.device_map.empty() || !options.max_memory.empty();
  if (!is_archive(options.model) || (!plans && options.plan.empty() && !has_example(options))) {
    if (plans) {
      fail("{} is no model, so devices mean nothing to it\n  name the model to plan anew, or leave them out",
           options.model);
    }
    return read_plan(options.model);
  }
  if (options.subjects.empty()) {
    options.keys.advise = true;
    options.given.insert("advise");
  }
  return plan_for(load_mapped(options.model), options);
}

}  // namespace

std::string present(const Plan& plan, const Options& options, std::vector<std::string> written) {
  for (const auto& [path, view] : {std::pair(options.report, &Plan::to_html), std::pair(options.dot, &Plan::to_dot),
                                   std::pair(options.trace, &Plan::to_trace)}) {
    if (!path.empty()) {
      write_file(written.emplace_back(path), (plan.*view)());
    }
  }
  if (options.json) {
    return plan.to_json();
  }
  std::string text = format_plan(plan, takes_colour());
  for (const std::string& path : written) {
    text += "wrote " + one_line(path) + "\n";
  }
  return text;
}

std::string show(const Options& options) {
  protect_inputs(options);
  return present(read_plan(options.model), options, {});
}

std::string explain(const Options& options) {
  const Report report = cleave::explain(plan_to_explain(options), options.subjects);
  return options.json ? format_json(report.json) : report.text;
}

std::string diff(const Options& options) {
  const Report report = cleave::diff(read_plan(options.model), read_plan(options.other_plan));
  return options.json ? format_json(report.json) : report.text;
}

}  // namespace cleave::cli
