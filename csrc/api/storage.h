#pragma once

#include "io/mapped_module.h"

namespace cleave {

/// `load` for a model that is only planned, copied or saved: its weights stay in the file, and nothing may write to
/// them.
torch::jit::Module load_mapped(const std::filesystem::path& path, Mapping mapping = Mapping::kAll);

}  // namespace cleave
