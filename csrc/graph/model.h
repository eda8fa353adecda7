#pragma once

#include <cleave/plan.h>
#include <cleave/support.h>

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "graph/task_graph.h"

namespace cleave {

/// The tensors that an operator took and made.
using Signature = std::pair<std::vector<TensorInfo>, std::vector<TensorInfo>>;

/// All that the planner knows of a model. The front end makes one from a module, and a test can make one by hand.
struct Model {
  /// Identifies the model and inputs that a plan or a profile is valid for. Rewrites such as fusion do not change it.
  struct Source {
    std::string fingerprint{};
    std::vector<std::string> methods{"forward"};
    std::vector<Plan::Example> examples{};
    std::string inputs{};                   ///< The shapes and dtypes of the largest examples, as a profile has them.
    std::string caller = "cpu";             ///< The device of the examples' tensors.
    std::vector<std::string> attributes{};  ///< The paths of all submodules and weights.
    std::string constants{};                ///< As in a plan.
  };

  TaskGraph graph;  ///< Sized on each method's largest example.
  Plan::Sizing sizing{"shapes", {}};
  IdVector<TaskId, std::set<Signature>> signatures{};  ///< May be empty.
  std::vector<TaskGraph> other_examples{};             ///< The same tasks, sized on each further example.
  /// May be empty. The planner hands these to the user's predicates, and never looks into them.
  IdVector<TaskId, const torch::jit::Node*> nodes{};
  Source source{};
  std::vector<FusedGroup> groups{};         ///< The rewrites that made this graph from the source.
  std::map<TaskId, std::int64_t> bounds{};  ///< The tasks whose counts depend on data, with the most that is planned.
  Plan::Cuts cuts{};                        ///< The rewrites that came before `groups`.
};

}  // namespace cleave
