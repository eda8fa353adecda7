#include "api/storage.h"

#include "api/planning.h"
#include "archive/exported_file.h"
#include "archive/module_file.h"
#include "archive/module_writer.h"
#include "archive/split_files.h"
#include "frontend/machine.h"
#include "kernels/registration.h"
#include "support/guard.h"
#include "support/text.h"
#include "transform/pipeline/rank_shard.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

void prepare_to_load(const fs::path& path) {
  register_fused_operators();
  if (!c10::is_privateuse1_backend_registered() && uses_simulated_devices(path)) {
    load_simulated_devices();
  }
}

[[noreturn]] void refuse_as_exported(const fs::path& path) {
  fail(
      "{} would be a .pt2 file, which is written only from an exported model and its plan\n  name a TorchScript file, "
      "such as {}",
      path.string(), fs::path(path).replace_extension(".pt").string());
}

}  // namespace

bool names_exported_file(const fs::path& path) {
  return lower_case(path.extension().string()) == ".pt2";
}

jit::Module load(const fs::path& path, std::optional<c10::Device> map_location) {
  prepare_to_load(path);
  return read_module(path, map_location);
}

jit::Module load_mapped(const fs::path& path, Mapping mapping) {
  prepare_to_load(path);
  return map_module(path, mapping);
}

jit::Module load_with_stages(const fs::path& path) {
  prepare_to_load(path);
  const auto placed = map_source_of_placed(path);
  return placed ? cleave::apply(placed->first, placed->second) : read_module(path, std::nullopt);
}

Plan plan(const fs::path& model, const Inputs& example, const Config& config) {
  return plan(load_mapped(model), example, config);
}

void save(const jit::Module& module, const fs::path& path) {
  guarded("save " + path.string(), [&] {
    if (names_exported_file(path)) {
      refuse_as_exported(path);
    }
    draft_module(module, path)->commit();
    if (!module.hasattr(kRankAttribute)) {  // A copy of one rank's file does not replace the others.
      remove_earlier_splits(path, 1);
    }
  });
}

void save_split(const jit::Module& module, const fs::path& path, const Plan& plan, Analysis analysis) {
  guarded("save " + path.string(), [&] {
    if (names_exported_file(path)) {
      if (exported::source_of(module) == nullptr) {
        refuse_as_exported(path);
      }
      write_exported(module, exported::place_program(module, plan, analysis), plan, path);
      return;
    }
    const jit::Module split = apply_plan(module, plan, std::move(analysis), Relocation::kLabel);
    if (ranks_of(plan) == 1 || plan.stages.empty()) {
      save(split, path);
      return;
    }
    check_name_is_free_for_ranks(path);
    std::vector<std::unique_ptr<AtomicFile>> files;  // Committed last: old and new shards must not mix.
    for_each_rank_shard(split, plan, torch_devices_of(plan), [&](std::int64_t rank, const jit::Module& shard) {
      files.push_back(draft_module(shard, file_of_rank(path, rank)));
    });
    std::ranges::for_each(files, &AtomicFile::commit);
    remove_earlier_splits(path, ranks_of(plan));
  });
}

void save(const jit::Module& module, const fs::path& path, const Plan& plan) {
  Planned adopted = adopt_plan(module, plan);
  save_split(module, path, adopted.plan, std::move(adopted.analysis));
}

void save(const fs::path& model, const fs::path& path, const Plan& plan) {
  save(load_mapped(model), path, plan);
}

}  // namespace cleave
