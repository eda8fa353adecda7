#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "alias/copy_rules.h"
#include "graph/task_graph.h"

namespace cleave {

struct MethodAnalysis : AnalyzedProgram {
  using AnalyzedProgram::AnalyzedProgram;

  TaskId entry{};
  TaskId exit{};
};

struct AnalysisOptions {
  bool move_random_ops = false;
  /// The module's tensors can be copied but not moved, as under the pass. State that is written stays with the caller.
  bool weights_stay = false;
  // As in a config.
  std::int64_t in_flight = 1;
  std::map<std::string, std::int64_t> bounds{};
  std::map<std::string, std::int64_t> cache{};
  bool donate = false;
  std::map<std::string, double> frequency{};
};

/// The options in a config, or those that a plan records.
template <class Keys>
AnalysisOptions analysis_options(const Keys& keys) {
  return {.move_random_ops = keys.move_random_ops,
          .in_flight = keys.in_flight,
          .bounds = keys.bounds,
          .cache = keys.cache,
          .donate = keys.donate,
          .frequency = keys.frequency};
}

/// A weight of the module that the methods read only as shards, each from a new attribute of the root.
struct ShardedWeight {
  struct Shard {
    std::string attribute;
    std::string name;  ///< As a plan has it: "head.weight[0:1000]".
    std::int64_t first;
    std::int64_t end;
    at::Tensor tensor;  ///< On a storage of its own. It may have no data yet, if cutting it takes a copy.
  };
  at::Tensor whole;
  std::int64_t dim;
  std::vector<Shard> shards;
};

/// All that is known of some methods without running them. `graph` has no sizes yet; `size_values` adds them.
struct Analysis {
  AnalysisOptions options;
  std::vector<MethodAnalysis> methods;
  TaskGraph graph;
  IdVector<TaskId, jit::Node*> nodes;  ///< Null for a method's entry and exit.
  std::unordered_map<const jit::Node*, TaskId> task_of;
  std::unordered_map<const c10::StorageImpl*, WeightId> weight_of;
  std::vector<ShardedWeight> sharded;
};

/// Builds one task graph for all the methods, with edges for data, aliased writes, side effects and random draws.
Analysis analyze(std::vector<Program> programs, const AnalysisOptions& options);

/// Analyses the same methods again, after their IR has been edited.
Analysis analyze_again(Analysis stale);

/// Identifies a model by its nodes, their literal arguments and its weights' shapes. Weights' values play no part,
/// so a plan outlives fine-tuning.
std::string fingerprint(const Analysis& analysis);

/// A hash of the settings that `fingerprint` leaves out, and that sizes may depend on: scale factors, flags, texts,
/// numbers that are attributes or that only reach an operator through arithmetic, and the weights' layouts.
std::string hash_of_constants(const Analysis& analysis);

/// The values that a node and its descendants use, and that are defined outside it. Argument lists are seen through.
std::vector<jit::Value*> free_values(const Effects& effects, jit::Node* node);

}  // namespace cleave
