#pragma once

#include <torch/csrc/jit/runtime/graph_executor.h>

#include "runtime/executor/lockstep.h"
#include "runtime/executor/streams.h"
#include "transform/pipeline/execution_plan.h"

namespace cleave {

/// An execution plan with the executors and streams that one rank needs to run it. Immutable, so threads may share it.
struct LoadedPlan {
  /// What runs a segment on one of its devices or, if it has inner stages, on one of the threads that steer those.
  struct Replica {
    std::shared_ptr<jit::GraphExecutor> executor;
    jit::Stack fixed;  ///< The segment's inputs: module attributes, with None for each per-request value.
    Streams streams;
    std::shared_ptr<const Lockstep> lockstep{};  ///< If set, requests can run together and share the fetches.
  };

  /// What a segment sends to another rank whose segments wait for it.
  struct Delivery {
    std::vector<std::size_t> outputs;  ///< Indices into the segment's outputs.
    std::vector<bool> hollow;          ///< For each output sent, whether the receiver needs none of its data.
  };

  jit::Module split;
  ExecutionPlan execution;
  std::int64_t rank = 0;
  std::vector<c10::Device> devices{};       ///< The devices of this rank.
  std::vector<c10::Device> with_streams{};  ///< Those of its weights, if they have streams.
  std::map<jit::Function*, std::unique_ptr<jit::Function>> inner_stages{};  ///< What is called in place of each.
  std::vector<std::vector<Replica>> replicas{};                ///< By segment. Other ranks' segments have none.
  std::vector<std::map<std::int64_t, Delivery>> deliveries{};  ///< By segment, and then by rank.
  std::vector<int> readers{};                                  ///< By slot: its reads by this rank's segments.
};

/// The worker that runs a replica of a segment. The devices' workers come first, then the one for the code between
/// stages, and then those that steer requests through branches and loops.
std::size_t worker_of(const Plan& plan, const ExecutionPlan::Segment& segment, std::size_t replica);

/// `devices[i]` is for `plan.devices[i]`. Without `rank`, this process runs all segments. Copies weights to replicas.
LoadedPlan load_plan(const jit::Module& split, const Plan& plan, const std::string& method,
                     const std::vector<c10::Device>& devices, std::optional<std::int64_t> rank);

}  // namespace cleave
