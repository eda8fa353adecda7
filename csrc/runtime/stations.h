#pragma once

#include <torch/csrc/jit/runtime/graph_executor.h>

#include "runtime/course.h"
#include "runtime/streams.h"

namespace cleave {

/// A course, made ready for one rank to run. It does not change afterwards, so threads may share it.
struct Stations {
  /// A step on one of its devices.
  struct Replica {
    std::unique_ptr<jit::GraphExecutor> executor;
    jit::Stack fixed;  ///< The step's inputs, with None for each that is not fixed.
    Streams streams;
  };

  /// What a step sends to a rank that has steps which follow it.
  struct Delivery {
    std::vector<std::size_t> outputs;  ///< Places among the step's.
    std::vector<bool> hollow;          ///< For each of those, whether its data is of no use there.
  };

  jit::Module split;
  Course course;
  std::int64_t rank = 0;
  std::vector<c10::Device> devices{};                          ///< This rank's.
  std::vector<c10::Device> with_streams{};                     ///< The CUDA devices that its weights are on.
  std::vector<std::vector<Replica>> replicas{};                ///< By step. Other ranks' steps have none.
  std::vector<std::map<std::int64_t, Delivery>> deliveries{};  ///< By step, and then by rank.
  std::vector<int> readers{};                                  ///< By slot: how often this rank's steps take it.
};

/// `devices` are the plan's. Without `rank`, this process has them all. Copies the weights of replicas.
Stations stations_of(const jit::Module& split, const Plan& plan, const std::string& method,
                     const std::vector<c10::Device>& devices, std::optional<std::int64_t> rank);

}  // namespace cleave
