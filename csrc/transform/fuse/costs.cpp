#include "transform/fuse/costs.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "kernels/arena.h"
#include "kernels/group.h"
#include "transform/fuse/layer_sizes.h"

namespace cleave {
namespace {

using layers::LayerKind;
/// A layer's speed over ATen's, in round figures. See "Fusion" in docs/benchmarks.md.
constexpr float kSpeedOfALayer = 1.5;
/// What a kept group costs on each call: it only looks whether its weights have changed.
constexpr float kSpeedOfAKeptGroup = 1e9;
/// The blocks of sums, panels and tiles that a thread keeps, and the arena's last huge page.
constexpr Bytes kBuffersOfAThread = Bytes{4} << 20;
constexpr Bytes kHugePage = Bytes{2} << 20;

class GroupCosts {
 public:
  GroupCosts(const Model& original, const std::vector<AppliedGroup>& groups)
      : original_(original), workspace_(original.graph.tasks.size()), moved_(original.graph.tasks.size()) {
    for (const Step& step : original.graph.steps) {
      moved_[step.task] = std::max(moved_[step.task], bytes_moved(original.graph, step));
      workspace_[step.task] = std::max(workspace_[step.task], step.workspace);
    }
    for (const AppliedGroup& group : groups) {
      groups_[group.tasks.front()] = &group;
      turns_images_ =
          turns_images_ || layers::kind_of_layer(group.recipe.operations.front()) == LayerKind::kConvolution;
      uses_arena_ = uses_arena_ || layers::match_layer(group.recipe);
    }
  }

  void add_to(TaskGraph& graph, const Origins& origins) const {
    graph.arena = {Bytes{kArenaBytes}, kHugePage + (kBuffersOfAThread * at::get_num_threads())};
    std::set<std::pair<std::string, std::set<std::size_t>>> counted;
    for (Step& step : graph.steps) {
      const auto found = origins[step.task].empty() ? groups_.end() : groups_.find(origins[step.task].front());
      if (found == groups_.end()) {
        continue;
      }
      const AppliedGroup& group = *found->second;
      const Bytes off_the_host = std::max(step.workspace, group.inner_bytes + most_workspace(group));
      add_host_costs(graph, group, step);
      // A weight is packed once, however often and in whichever methods it is used.
      if (step.packed > 0 && !counted.insert(what_is_packed(graph, group, step)).second) {
        step.packed = 0;
      }
      add_unfused_costs(graph, group, off_the_host, step);
    }
  }

 private:
  [[nodiscard]] Bytes most_workspace(const AppliedGroup& group) const {
    return workspace_[std::ranges::max(group.tasks, {}, [&](TaskId each) { return workspace_[each]; })];
  }

  /// The operator, and the weights that it reads. A group on a view of a weight, or on a kept result, is its own case.
  static std::pair<std::string, std::set<std::size_t>> what_is_packed(const TaskGraph& graph, const AppliedGroup& group,
                                                                      const Step& step) {
    std::set<std::size_t> weights;
    Bytes bytes = 0;
    for (const Use& use : step.uses) {
      if (const Value& value = graph.values[use.value];
          value.is_attribute && value.bytes == graph.weights[value.weight].bytes) {
        weights.insert(index(value.weight));
        bytes += value.bytes;
      }
    }
    const bool is_on_whole_weights = group.recipe.ending != Recipe::Ending::kKeep && 8 * bytes >= step.packed;
    return {
        is_on_whole_weights ? fmt::format("{} {}", group.recipe.operations.front().op, step.packed) : group.group.name,
        weights};
  }

  void add_host_costs(const TaskGraph& graph, const AppliedGroup& group, Step& step) const {
    Bytes results = 0;
    for (const ValueId made : step.makes) {
      results += graph.values[made].storage;
    }
    const std::optional<layers::Layer> layer = layers::match_layer(group.recipe);
    if (group.recipe.ending == Recipe::Ending::kKeep) {
      step.packed = results;
      step.fused_speed = kSpeedOfAKeptGroup;
    } else if (layer) {
      LayerMemory most;
      for (const Signature& signature : original_.signatures[group.tasks.front()]) {
        const LayerMemory own = memory_of_layer(group.recipe.operations.front(), signature);
        most = {std::max(most.packed, own.packed), std::max(most.copies, own.copies)};
      }
      step.packed = most.packed;
      step.workspace = std::max(step.workspace, most.copies);
      step.fused_speed = kSpeedOfALayer;
    }
    const bool may_restore = !layer || layers::keeps_layouts(layer->kind);
    if (turns_images_ && may_restore && takes_turned_images(group.recipe)) {
      step.workspace += results;  // Its turned results, while they are copied to the original's layout.
    }
    if (uses_arena_ && group.recipe.ending != Recipe::Ending::kKeep) {
      // As if no block were ever reused, so that this holds for any order. Any size but zero also counts `arena.fixed`.
      step.in_arena = std::max<Bytes>(static_cast<Bytes>(room_in_arena(results) + room_in_arena(step.workspace)), 1);
    }
    if (layer && layer->kind == LayerKind::kLookup) {
      step.traffic = moved_[group.tasks.front()];
    }
  }

  void add_unfused_costs(const TaskGraph& graph, const AppliedGroup& group, Bytes workspace, Step& step) const {
    Bytes traffic = 0;
    std::uint32_t calls = 0;
    for (const TaskId member : group.tasks) {
      traffic += moved_[member];
      calls += moved_[member] > 0 ? 1 : 0;
    }
    step.unfused_workspace = std::max<Bytes>(workspace - step.workspace, 0);
    step.unfused_traffic = std::max<Bytes>(traffic - bytes_moved(graph, step), 0);
    step.unfused_calls = std::max(calls, 1U) - 1;
  }

  const Model& original_;
  IdVector<TaskId, Bytes> workspace_;  ///< The most of each original task's steps, as is `moved_`.
  IdVector<TaskId, Bytes> moved_;
  std::unordered_map<TaskId, const AppliedGroup*> groups_;  ///< By their first members.
  bool turns_images_ = false;
  bool uses_arena_ = false;
};

}  // namespace

void add_costs_of_groups(const Model& original, const std::vector<AppliedGroup>& groups, Rewritten& fused) {
  const GroupCosts costs(original, groups);
  costs.add_to(fused.model.graph, fused.origins);
  for (TaskGraph& other : fused.model.other_examples) {
    costs.add_to(other, fused.origins);
  }
}

}  // namespace cleave
