#pragma once

#include <cleave/plan.h>

#include "archive/mapped_module.h"
#include "frontend/analysis.h"

namespace cleave {

/// `load` for a model that is only planned, copied or saved: its weights stay in the file, and nothing may write to
/// them.
torch::jit::Module load_mapped(const std::filesystem::path& path, Mapping mapping = Mapping::kAll);

/// `load` for a pipeline. A placed .pt2 file has no stages, so its plan is applied to the program that it was made
/// from.
torch::jit::Module load_with_stages(const std::filesystem::path& path);

/// `save` with a plan that needs no revising, and with its analysis.
void save_split(const jit::Module& module, const std::filesystem::path& path, const Plan& plan, Analysis analysis);

/// Whether a path ends in ".pt2".
bool names_exported_file(const std::filesystem::path& path);

}  // namespace cleave
