#pragma once

#include <torch/csrc/jit/runtime/graph_executor.h>

#include "runtime/executor/streams.h"
#include "transform/pipeline/execution_plan.h"

namespace cleave {

/// A course, made ready for one rank to run. It does not change afterwards, so threads may share it.
struct LoadedPlan {
  /// A segment on one of its devices.
  struct Replica {
    std::unique_ptr<jit::GraphExecutor> executor;
    jit::Stack fixed;  ///< The segment's inputs, with None for each that is not fixed.
    Streams streams;
  };

  /// What a segment sends to a rank that has segments which follow it.
  struct Delivery {
    std::vector<std::size_t> outputs;  ///< Places among the segment's.
    std::vector<bool> hollow;          ///< For each of those, whether its data is of no use there.
  };

  jit::Module split;
  ExecutionPlan execution;
  std::int64_t rank = 0;
  std::vector<c10::Device> devices{};                          ///< This rank's.
  std::vector<c10::Device> with_streams{};                     ///< The CUDA devices that its weights are on.
  std::vector<std::vector<Replica>> replicas{};                ///< By segment. Other ranks' segments have none.
  std::vector<std::map<std::int64_t, Delivery>> deliveries{};  ///< By segment, and then by rank.
  std::vector<int> readers{};                                  ///< By slot: how often this rank's segments take it.
};

/// `devices` are the plan's. Without `rank`, this process has them all. Copies the weights of replicas.
LoadedPlan load_plan(const jit::Module& split, const Plan& plan, const std::string& method,
                     const std::vector<c10::Device>& devices, std::optional<std::int64_t> rank);

}  // namespace cleave
