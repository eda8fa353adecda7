#include <iostream>

#include "cli/request.h"
#include "core/text.h"
#include "io/files.h"
#include "runtime/share.h"

namespace cleave::cli {
namespace {

void report(const Plan& plan, const Options& options, const std::vector<std::string>& written) {
  if (options.json) {
    std::cout << plan.to_json();
  } else {
    std::cout << plan;
    std::ranges::for_each(written, [](const std::string& path) { std::cout << "wrote " << printable(path) << "\n"; });
  }
}

}  // namespace

void plan(const Options& options) {
  protect_model(options, "plan");
  const Plan plan = plan_for(load(options.model, c10::kCPU), options);
  if (!options.output.empty()) {
    write_file(options.output, plan.to_json());
  }
  report(plan, options, std::vector(options.output.empty() ? 0 : 1, options.output));
}

void split(const Options& options) {
  const torch::jit::Module module = load(options.model, c10::kCPU);
  const Plan plan = plan_for(module, options);
  save(module, options.output, plan);
  const std::int64_t ranks = plan.stages.empty() ? 1 : ranks_of(plan);
  std::vector<std::string> written(ranks, options.output);
  for (std::int64_t rank = 0; ranks > 1 && rank < ranks; ++rank) {
    written[rank] = file_of_rank(options.output, rank);
  }
  report(plan, options, written);
}

}  // namespace cleave::cli
