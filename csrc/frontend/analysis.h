#pragma once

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
  /// The module's tensors cannot be moved, only copied. So state that is written to stays with the caller.
  bool weights_stay = false;
};

/// All that is known of some methods without running them. It leaves `graph` unsized.
struct Analysis {
  AnalysisOptions options;
  std::vector<MethodAnalysis> methods;
  TaskGraph graph;
  IdVector<TaskId, jit::Node*> nodes;  ///< Null for a method's entry and exit.
  std::unordered_map<const jit::Node*, TaskId> task_of;
  std::unordered_map<const c10::StorageImpl*, WeightId> weight_of;
};

/// Builds the one dependency graph: data, aliasing, writes, side effects and the order of random draws.
Analysis analyze(std::vector<Program> programs, const AnalysisOptions& options);

/// The same anew, after its graphs have changed.
Analysis analyze_again(Analysis stale);

/// Identifies a model by its nodes, their literal arguments and its weights' shapes. Weights' values play no part,
/// so a plan outlives fine-tuning.
std::string fingerprint(const Analysis& analysis);

/// The values that a node and its descendants use, and that are defined outside it. Argument lists are seen through.
std::vector<jit::Value*> free_values(const Effects& effects, jit::Node* node);

}  // namespace cleave
