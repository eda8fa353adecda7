#include "api/planning.h"
#include "api/storage.h"
#include "archive/module_file.h"
#include "cli/request.h"
#include "cli/views.h"
#include "support/files.h"
#include "transform/pipeline/rank_shard.h"

namespace cleave::cli {
namespace {

std::string export_and_present(const torch::jit::Module& module, const Plan& plan, const Options& options,
                               std::vector<std::string> written) {
  if (!options.export_device_map.empty()) {
    write_file(written.emplace_back(options.export_device_map), to_accelerate(module, plan));
  }
  return present(plan, options, std::move(written));
}

}  // namespace

std::string plan(const Options& options) {
  protect_inputs(options, options.plan.empty() || is_archive(options.plan) ? "" : options.plan);
  const torch::jit::Module module = load_mapped(options.model);
  const Plan plan = plan_for(module, options);
  std::vector<std::string> written;
  if (!options.output.empty()) {
    write_file(options.output, plan.to_json());
    written.push_back(options.output);
  }
  return export_and_present(module, plan, options, written);
}

std::string split(const Options& options) {
  protect_inputs(options, options.model);
  const torch::jit::Module module = load_mapped(options.model);
  auto [plan, analysis] = options.plan.empty() ? plan_module(module, {}, request_for(module, options))
                                               : adopt_plan(module, plan_for(module, options));
  save_split(module, options.output, plan, std::move(analysis));
  const std::int64_t ranks = plan.stages.empty() ? 1 : ranks_of(plan);
  std::vector<std::string> written(ranks, options.output);
  for (std::int64_t rank = 0; ranks > 1 && rank < ranks; ++rank) {
    written[rank] = file_of_rank(options.output, rank);
  }
  return export_and_present(module, plan, options, written);
}

}  // namespace cleave::cli
