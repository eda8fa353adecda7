#pragma once

#include <cleave/fuse.h>

#include <vector>

#include "ir/program.h"

namespace cleave {

/// A copy of the module in which the groups of one method are fused.
jit::Module fuse_module(const jit::Module& module, const Inputs& example, const FuseOptions& options);

/// The groups that such a module carries. Any other has none.
std::vector<FusedGroup> recorded_groups(const jit::Module& module);

}  // namespace cleave
