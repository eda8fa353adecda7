#pragma once

#include <cleave/error.h>
#include <torch/csrc/jit/api/module.h>

#include <string>
#include <vector>

namespace cleave {

/// A module whose `forward` computes just `outputs` of `method`, with its own copy of just the weights they need.
///
/// A name is a module's path ("layer3", or "relu#2" for its second call), a node's name, an argument's, or a position
/// in the result ("[0]"). Brackets after it take a part: "lstm[0]", "backbone[out]". One output is returned as it is,
/// and several as a tuple. Without `outputs`, it returns the original's result.
///
/// `inputs` are the new arguments, and without them it takes the original's. `reserved` has the paths of attributes
/// and submodules whose weights stay although they are unused.
CLEAVE_API torch::jit::Module prune(const torch::jit::Module& module, const std::vector<std::string>& outputs,
                                    const std::vector<std::string>& inputs = {},
                                    const std::vector<std::string>& reserved = {},
                                    const std::string& method = "forward");

}  // namespace cleave
