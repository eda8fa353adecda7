#include <iostream>

#include "cli/request.h"
#include "core/text.h"
#include "io/files.h"

namespace cleave::cli {
namespace {

void report(const Plan& plan, const Options& options) {
  if (options.json) {
    std::cout << plan.to_json();
  } else {
    std::cout << plan << (options.output.empty() ? "" : "wrote " + printable(options.output) + "\n");
  }
}

}  // namespace

void plan(const Options& options) {
  protect_model(options, "plan");
  const Plan plan = plan_for(load(options.model, c10::kCPU), options);
  if (!options.output.empty()) {
    write_file(options.output, plan.to_json());
  }
  report(plan, options);
}

void split(const Options& options) {
  const torch::jit::Module module = load(options.model, c10::kCPU);
  const Plan plan = plan_for(module, options);
  save(module, options.output, plan);
  report(plan, options);
}

}  // namespace cleave::cli
