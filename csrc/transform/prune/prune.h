#pragma once

#include "ir/program.h"

namespace cleave {

struct PruneRequest {
  std::vector<std::string> outputs;   ///< Empty means the method's result.
  std::vector<std::string> inputs;    ///< Empty means the method's arguments.
  std::vector<std::string> reserved;  ///< Paths of attributes and submodules.
  std::string method = "forward";
};

jit::Module prune_module(const jit::Module& module, const PruneRequest& request);

}  // namespace cleave
