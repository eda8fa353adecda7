#pragma once

#include <cleave/error.h>
#include <cleave/inputs.h>
#include <cleave/plan.h>
#include <torch/csrc/jit/api/module.h>

#include <string>
#include <vector>

namespace cleave {

struct FuseOptions {
  std::string method = "forward";  ///< The one that the example is for.
  bool lone_ops = false;           ///< Also wraps elementwise operators that have no neighbour to join.
  /// Fuses only chains and norm patterns, which round as the original does. No weight is packed, and no sum reordered.
  bool exact = false;
};

/// A drop-in for `module`, with its own copy of the weights, whose layers, chains of elementwise operators and norm
/// patterns run as one kernel each on the host. It saves and loads, but only where Cleave's library is loaded.
CLEAVE_API torch::jit::Module fuse(const torch::jit::Module& module, const Inputs& example,
                                   const FuseOptions& options = {});

/// The groups of a module that was fused, or split with `fuse`, in program order. Any other module has none.
CLEAVE_API std::vector<FusedGroup> groups_of(const torch::jit::Module& module);

}  // namespace cleave
