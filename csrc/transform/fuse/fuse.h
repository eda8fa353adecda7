#pragma once

#include <cleave/fuse.h>

#include <vector>

#include "ir/program.h"
#include "transform/fuse/members.h"

namespace cleave {

/// Sets of tasks, each in program order.
using Groups = std::vector<std::vector<TaskId>>;

struct ChosenGroup {
  std::vector<TaskId> tasks;
  bool is_kept = false;
};

/// The last part of a group's name, by which a plan also tells the groups that are kept.
inline constexpr std::string_view kFusedName = "cleave::fused";
inline constexpr std::string_view kKeptName = "cleave::kept";

/// Chooses the groups to fuse: each member joins those whose results it takes, if they have its shape. No task outside
/// a group comes both after one of its members and before another: not for data, nor for a write, a side effect or a
/// draw. With `lone_ops`, an elementwise member that joins nothing is a group of its own.
std::vector<ChosenGroup> choose_groups(const TaskGraph& graph, const Members& members, bool lone_ops);

/// A block's tasks in an order in which they can run, and in which each given group is one entry. Every other task is
/// an entry of its own. A group comes out in pieces if it cannot run as one. `group_of` is -1 for a task in no group.
Groups gather_groups(const TaskGraph& graph, const std::vector<TaskId>& block, const IdVector<TaskId, int>& group_of);

/// A group that has become one node.
struct AppliedGroup {
  FusedGroup group;
  std::vector<TaskId> tasks;
  Bytes inner_bytes = 0;  ///< The most that its original operators hold at once, beyond its results.
  Recipe recipe{};
};

struct AppliedGroups {
  std::vector<AppliedGroup> groups;
  /// For each node of the fused graphs, the tasks of the original analysis that it stands for.
  std::unordered_map<const jit::Node*, std::vector<TaskId>> origins;
};

/// Replaces each group in the analysed methods' graphs with one operator. All other nodes keep their names. The
/// analysis is then out of date. `sized` gives the groups' figures, and may be null where those are not wanted.
AppliedGroups apply_groups(Analysis& analysis, const std::vector<ChosenGroup>& groups, const Model* sized);

/// Each fused operator in the graph, with its recipe.
std::vector<std::pair<jit::Node*, Recipe>> groups_in(jit::Graph& graph);

/// Gives a fused operator its recipe with another ending.
void set_ending(jit::Node* group, Recipe recipe, Recipe::Ending ending);

/// Lets each group pass its images on turned if only groups read them, and `are_together` holds for it and each of
/// those. A copy to another device would lose the mark of kernels/layouts.h.
void pass_images_on(jit::Graph& graph, const std::function<bool(const jit::Node*, const jit::Node*)>& are_together);

/// Whether any group in the graph is a layer. Only a plan with layers counts the arena.
bool has_layers(jit::Graph& graph);

/// Lets the graph's chains take their results from the arena of kernels/arena.h.
void put_results_in_arena(jit::Graph& graph);

/// A copy of the module in which the groups of one method are fused.
jit::Module fuse_module(const jit::Module& module, const Inputs& example, const FuseOptions& options);

/// The groups that `fuse_module` recorded in a module. Empty for any other module.
std::vector<FusedGroup> recorded_groups(const jit::Module& module);

}  // namespace cleave
