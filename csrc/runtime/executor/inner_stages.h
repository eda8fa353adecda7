#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <map>
#include <memory>

#include "runtime/executor/streams.h"

namespace cleave {

/// A function that has a device's worker run `stage` on its `streams`, and waits for that. It stands in for a stage
/// inside a branch or a loop, so that the device still runs one stage at a time while several requests are in there.
std::unique_ptr<torch::jit::Function> handed_to_worker(torch::jit::Function& stage, std::size_t worker,
                                                       Streams streams);

/// A copy of `graph` that calls each function's stand-in in its place.
std::shared_ptr<torch::jit::Graph> with_stand_ins(
    torch::jit::Graph& graph, const std::map<torch::jit::Function*, std::unique_ptr<torch::jit::Function>>& stand_ins);

}  // namespace cleave
