#pragma once

#include "runtime/executor/engine.h"

namespace cleave {

/// The file that this process should load for the split at `path`: its rank's shard if there is one, else `path`.
std::filesystem::path own_file(const std::filesystem::path& path);

/// Throws for a module that no pipeline can run.
std::unique_ptr<Engine> start_engine(const jit::Module& split, const PipelineOptions& options);

}  // namespace cleave
