#pragma once

#include <cleave/config.h>
#include <cleave/error.h>
#include <torch/csrc/jit/api/module.h>

#include <string>
#include <vector>

namespace cleave {

struct FuseOptions {
  std::string method = "forward";  ///< The one that the example is for.
  bool lone_ops = false;           ///< Also wraps elementwise operators that have no neighbour to join.
};

/// Operators that run as one kernel.
struct FusedGroup {
  std::vector<std::string> nodes;  ///< As named in the original.
  std::int64_t bytes_saved = 0;    ///< The reads and writes of inner values that one call on the example does without.
  bool operator==(const FusedGroup&) const = default;
};

/// A drop-in for `module`, with its own copy of the weights, whose chains of elementwise operators and norm patterns
/// run as one kernel each on the host. It saves and loads, but only where Cleave's library is loaded.
CLEAVE_API torch::jit::Module fuse(const torch::jit::Module& module, const Inputs& example,
                                   const FuseOptions& options = {});

/// The groups of a fused module, in program order. Any other module has none.
CLEAVE_API std::vector<FusedGroup> groups_of(const torch::jit::Module& module);

}  // namespace cleave
