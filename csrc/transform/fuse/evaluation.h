#pragma once

#include "ir/program.h"

/// A scripted model asks for its modules' `training` at run time, and a batch norm's checks then stand between it and
/// its convolution. So `fuse` fuses a version of the method for evaluation, and keeps the original for training.
namespace cleave {

/// Turns a program into its version for evaluation. Returns the paths of the flags that it takes to be false.
std::vector<std::string> assume_evaluation(Program& program, const c10::IValue& self);

/// A graph that runs `for_training` if any of the flags is true, and otherwise `for_evaluation`.
std::shared_ptr<jit::Graph> choose_by_mode(const std::vector<std::string>& flags, jit::Graph& for_training,
                                           jit::Graph& for_evaluation);

}  // namespace cleave
