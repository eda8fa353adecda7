#include <algorithm>

#include "alias/alias_edges.h"
#include "alias/copy_rules.h"
#include "ir/values.h"
#include "support/disjoint_sets.h"

namespace cleave {
namespace {

/// The part of the points-to graph that reaches the result. Containers that hold or alias each other are one point.
class ResultPaths {
 public:
  explicit ResultPaths(const PointsToGraph& graph)
      : graph_(graph), containers_(graph.points.size()), into_(graph.points.size()), is_reached_(graph.points.size()) {
    for (std::size_t to = 0; to < graph.points.size(); ++to) {
      for (const PointsToGraph::Edge& edge : graph.points[to].from) {
        if (!graph.points[to].is_tensor && !graph.points[edge.point].is_tensor && edge.operand == nullptr) {
          containers_.join(to, edge.point);
        }
      }
    }
  }

  std::size_t point_of(const jit::Value* value) { return containers_.find(graph_.point_of.at(value)); }

  void trace_back_from(const jit::Value* result) {
    std::vector<std::vector<PointsToGraph::Edge>> from(graph_.points.size());
    for (std::size_t to = 0; to < graph_.points.size(); ++to) {
      for (const PointsToGraph::Edge& edge : graph_.points[to].from) {
        if (containers_.find(edge.point) != containers_.find(to)) {
          from[containers_.find(to)].push_back({containers_.find(edge.point), edge.operand});
        }
      }
    }
    std::vector<std::size_t> pending{point_of(result)};
    is_reached_[pending.back()] = true;
    while (!pending.empty()) {
      const std::size_t to = pending.back();
      pending.pop_back();
      for (const PointsToGraph::Edge& edge : from[to]) {
        into_[edge.point].push_back({to, edge.operand});
        if (!is_reached_[edge.point]) {
          is_reached_[edge.point] = true;
          pending.push_back(edge.point);
        }
      }
    }
  }

  [[nodiscard]] bool is_reached(std::size_t point) const { return is_reached_[point]; }

  /// The points whose memory may reach the result by two ways, and the lists of views that `chunk` and its like make.
  [[nodiscard]] std::vector<std::size_t> forks() const {
    std::vector<std::size_t> found;
    for (std::size_t point = 0; point < into_.size(); ++point) {
      if (into_[point].size() > 1 && graph_.points[point].root != PointsToGraph::Root::kArgument) {
        found.push_back(point);
      }
      for (const PointsToGraph::Edge& edge : into_[point]) {
        if (edge.operand != nullptr && !graph_.points[edge.point].is_tensor) {
          found.push_back(edge.point);
        }
      }
    }
    return found;
  }

  /// The operands through which the memory of `starts` is viewed on its way to the result.
  [[nodiscard]] std::unordered_set<const Operand*> views_after(std::vector<std::size_t> starts) const {
    std::unordered_set<const Operand*> views;
    std::unordered_set<std::size_t> seen(starts.begin(), starts.end());
    while (!starts.empty()) {
      const std::size_t point = starts.back();
      starts.pop_back();
      for (const PointsToGraph::Edge& edge : into_[point]) {
        views.insert(edge.operand);
        if (seen.insert(edge.point).second) {
          starts.push_back(edge.point);
        }
      }
    }
    return views;
  }

 private:
  const PointsToGraph& graph_;
  DisjointSets containers_;
  std::vector<std::vector<PointsToGraph::Edge>> into_;  ///< Here an edge's point is where it leads.
  std::vector<bool> is_reached_;
};

/// Whether one alias edge may pass the same memory on many times: because it is in a loop and its source is outside, or
/// because it joins or repeats lists.
bool may_repeat(const jit::Node* node, const Effect& effect, const AliasEdge& edge) {
  if (!is_one_tensor(edge.from->type()) &&
      (node->kind() == aten::mul || node->kind() == aten::add || node->kind() == c10::Symbol::aten("extend"))) {
    return true;
  }
  const auto writes_it = [&](const Operand& each) { return each.is_written() && each.value() == edge.from; };
  if (node->kind() == prim::Loop ||
      (effect.kind != TaskKind::kCompute && std::ranges::any_of(effect.operands, writes_it))) {
    return false;
  }
  for (const jit::Node* inner = node; inner->owningBlock() != edge.from->node()->owningBlock();) {
    inner = enclosing(inner);
    if (inner == nullptr || inner->kind() == prim::Loop) {
      return inner != nullptr;
    }
  }
  return false;
}

/// The operators that may have made the storage of `value`, found by searching back through containers, branches and
/// views of originals. `makers[point]` is the operator that makes a point, or null.
std::vector<const jit::Node*> makers_of(const jit::Value* value, const PointsToGraph& graph,
                                        const std::vector<const jit::Node*>& makers) {
  std::vector<const jit::Node*> found;
  std::vector<std::size_t> pending{graph.point_of.at(value)};
  std::unordered_set<std::size_t> seen(pending.begin(), pending.end());
  while (!pending.empty()) {
    const std::size_t point = pending.back();
    pending.pop_back();
    if (makers[point] != nullptr) {
      found.push_back(makers[point]);
    }
    for (const PointsToGraph::Edge& edge : graph.points[point].from) {
      if ((edge.operand == nullptr || edge.operand->access == Access::kOriginal) && seen.insert(edge.point).second) {
        pending.push_back(edge.point);
      }
    }
  }
  return found;
}

}  // namespace

void keep_results_shared(const Program& program, const PointsToGraph& graph, Effects& effects) {
  const c10::ArrayRef<jit::Value*> results = program.graph->outputs();
  if (results.size() != 1 || !holds_tensors(results[0]->type())) {
    return;
  }
  ResultPaths result(graph);
  result.trace_back_from(results[0]);
  std::vector<std::size_t> shared = result.forks();
  for (jit::Node* node : effects.order) {
    Effect& effect = effects.of.at(node);
    for (const AliasEdge& edge : alias_edges_of(node, effect)) {
      if (result.is_reached(result.point_of(edge.from)) && result.is_reached(result.point_of(edge.to)) &&
          may_repeat(node, effect, edge)) {
        shared.push_back(result.point_of(edge.from));
      }
    }
  }
  effects.results_share = !shared.empty();

  for (const jit::Value* argument : program.graph->inputs()) {
    if (holds_tensors(argument->type())) {
      shared.push_back(result.point_of(argument));
    }
  }
  const std::unordered_set<const Operand*> views = result.views_after(std::move(shared));
  std::vector<std::pair<Effect*, const jit::Value*>> followers;
  for (auto& [node, effect] : effects.of) {
    const auto viewed = std::ranges::find_if(effect.operands, &Operand::viewed);
    if (std::ranges::count(effect.operands, true, &Operand::viewed) == 1 && views.contains(&*viewed) &&
        viewed->access == Access::kCopy && !effect.draws) {
      viewed->access = Access::kOriginal;
      effect.follows_base = true;
      followers.emplace_back(&effect, viewed->value());
    }
  }

  std::vector<const jit::Node*> makers(graph.points.size(), nullptr);
  for (const auto& [value, point] : graph.point_of) {
    const auto effect = effects.of.find(value->node());
    if (effect != effects.of.end() && effect->second.kind == TaskKind::kCompute && !effect->second.on_caller) {
      makers[point] = value->node();
    }
  }
  for (const auto& [effect, base] : followers) {
    effect->base_makers = makers_of(base, graph, makers);
  }
}

}  // namespace cleave
