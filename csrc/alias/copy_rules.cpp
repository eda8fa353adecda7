#include "alias/copy_rules.h"

#include <algorithm>
#include <map>

#include "alias/operators.h"
#include "ir/values.h"
#include "support/disjoint_sets.h"

namespace cleave {
namespace {

/// Whether a copy of `value` may go stale at a position from `first` to `last`.
bool outdated_within(const AnalyzedProgram& method, const jit::Value* value, std::size_t first, std::size_t last) {
  const auto event = std::ranges::lower_bound(method.copies.autograd_events, first);
  return method.aliases.is_written_between(value, first, last) ||
         (event != method.copies.autograd_events.end() && *event <= last);
}

class CopyRuleFinder {
 public:
  CopyRuleFinder(const Program& program, Effects& effects, const AliasAnalysis& aliases)
      : program_(program),
        effects_(effects),
        aliases_(aliases),
        graph_(aliases.points_to()),
        groups_(graph_.points.size()),
        original_(graph_.points.size(), false) {}

  CopyRules run() && {
    find_outside_containers();
    for (jit::Node* node : effects_.order) {
      if (switches_grad_mode(node) || takes_gradient(node)) {
        result_.autograd_events.push_back(effects_.of.at(node).position);
      }
      demand_originals(node);
    }
    spread_demands();
    collect_groups();
    find_first_readers();
    keep_results_shared(program_, graph_, effects_);
    return std::move(result_);
  }

 private:
  /// Finds the containers that may be the caller's or the module's, or part of one of those.
  void find_outside_containers() {
    std::vector<std::vector<std::size_t>> into(graph_.points.size());
    for (std::size_t to = 0; to < graph_.points.size(); ++to) {
      for (const PointsToGraph::Edge& edge : graph_.points[to].from) {
        if (!edge.backward && !graph_.points[to].is_tensor && !graph_.points[edge.point].is_tensor) {
          into[edge.point].push_back(to);
        }
      }
    }
    container_roots_.resize(graph_.points.size());
    for (const PointsToGraph::Root root : {PointsToGraph::Root::kState, PointsToGraph::Root::kArgument}) {
      for (std::size_t start = 0; start < graph_.points.size(); ++start) {
        if (graph_.points[start].root == root) {
          pending_.push_back(start);
        }
      }
      while (!pending_.empty()) {
        const std::size_t point = pending_.back();
        pending_.pop_back();
        if (container_roots_[point] != root) {
          container_roots_[point] = root;
          pending_.insert(pending_.end(), into[point].begin(), into[point].end());
        }
      }
    }
  }

  void demand_originals(jit::Node* node) {
    Effect& effect = effects_.of.at(node);
    if (effect.kind != TaskKind::kCompute) {
      demand_for_host(node, effect);
      return;
    }
    for (Operand& operand : effect.operands) {
      if (takes_gradient(node) && node->kind() != aten::backward && operand.argument() == 1) {
        keep_identity(graph_.point_of.at(operand.value()));
      }
      const bool outlived = operand.viewed && !effect.consumes && operand.access != Access::kAsItIs &&
                            aliases_.is_written_after(operand.value(), effect.position);
      if (outlived || operand.access == Access::kOriginal) {
        operand.access = Access::kOriginal;
        demand(graph_.point_of.at(operand.value()));
      }
    }
  }

  void demand_for_host(jit::Node* node, Effect& effect) {
    for (const Operand& operand : effect.operands) {
      const jit::Value* value = operand.value();
      if (holds_tensors(value->type()) &&
          (depends_on_layout(node) || (operand.is_written() && is_tensor(value->type())))) {
        demand(graph_.point_of.at(value));
      }
      if (holds_tensors(value->type()) && asks_for_identity(node)) {
        keep_identity(graph_.point_of.at(value));
      }
    }
    const auto target = graph_.stores.find(node);
    if (target == graph_.stores.end()) {
      return;
    }
    // A tensor stored in the module goes to the device of the old contents; one stored in an argument, to the caller's.
    const PointsToGraph::Root root = container_roots_[target->second];
    const bool written_later = aliases_.is_written_after(target->second, effect.position);
    const bool stores_a_container = std::ranges::any_of(effect.operands, [](const Operand& operand) {
      return !operand.is_written() && holds_tensors(operand.value()->type()) && !is_one_tensor(operand.value()->type());
    });
    if (root == PointsToGraph::Root::kState ||
        (root == PointsToGraph::Root::kArgument && (written_later || stores_a_container))) {
      demand(target->second);
    } else if (root == PointsToGraph::Root::kArgument && effect.kind == TaskKind::kHost) {
      effect.kind = TaskKind::kCompute;
      effect.on_caller = true;
      for (Operand& operand : effect.operands) {
        operand.access =
            !operand.is_written() && holds_tensors(operand.value()->type()) ? Access::kCopy : Access::kAsItIs;
      }
    }
  }

  /// For a value whose identity is asked for (`a is b`): an operator that may return its very input must get no copy.
  void keep_identity(std::size_t start) {
    for (std::vector<std::size_t> pending{start}; !pending.empty();) {
      const std::size_t point = pending.back();
      pending.pop_back();
      if (!identified_.insert(point).second) {
        continue;
      }
      for (const PointsToGraph::Edge& edge : graph_.points[point].from) {
        if (edge.operand == nullptr) {
          pending.push_back(edge.point);
        } else if (!always_makes_a_view(edge.operand->holder)) {
          demand(point);
        }
      }
    }
  }

  void demand(std::size_t point) {
    if (!original_[point]) {
      original_[point] = true;
      pending_.push_back(point);
    }
  }

  void spread_demands() {
    while (!pending_.empty()) {
      const std::size_t point = pending_.back();
      pending_.pop_back();
      for (const PointsToGraph::Edge& edge : graph_.points[point].from) {
        if (edge.operand != nullptr && edge.operand->access != Access::kAsItIs) {
          edge.operand->access = Access::kOriginal;
        }
        groups_.join(edge.point, point);
        demand(edge.point);
      }
    }
  }

  /// The points that a compute node takes or makes, and for which a copy will not do.
  std::vector<std::size_t> originals_of(const jit::Node* node) const {
    std::vector<std::size_t> points;
    const Effect& effect = effects_.of.at(node);
    if (effect.kind == TaskKind::kCompute) {
      for (const Operand& operand : effect.operands) {
        if (operand.access == Access::kOriginal) {
          points.push_back(graph_.point_of.at(operand.value()));
        }
      }
      for (const jit::Value* output : node->outputs()) {
        if (holds_tensors(output->type()) && original_[graph_.point_of.at(output)]) {
          points.push_back(graph_.point_of.at(output));
        }
      }
    }
    return points;
  }

  void collect_groups() {
    for (const jit::Node* node : effects_.order) {
      const std::vector<std::size_t> points = originals_of(node);
      for (const std::size_t point : points) {
        groups_.join(points.front(), point);
      }
    }
    std::map<std::size_t, CopyRules::Group> groups;
    for (jit::Node* node : effects_.order) {
      if (const std::vector<std::size_t> points = originals_of(node); !points.empty()) {
        groups[groups_.find(points.front())].nodes.push_back(node);
      }
    }
    for (std::size_t source = 0; source < graph_.sources.size(); ++source) {
      const auto& [point, name, value, read] = graph_.sources[source];
      bool is_differentiated = false;  // A cached copy would receive the weight's gradient.
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        is_differentiated |= effects_.takes_gradients && tensor.requires_grad();
      });
      const bool fixed = read != nullptr && !original_[point] && !is_differentiated &&
                         (is_one_tensor(read->type()) || !aliases_.has_writers(point));
      result_.sources.push_back({name, value, fixed ? read : nullptr});
      if (const auto group = groups.find(groups_.find(point)); original_[point] && group != groups.end()) {
        group->second.sources.push_back(source);
      }
    }
    for (std::size_t point = 0; point < graph_.points.size(); ++point) {
      const PointsToGraph::Root root = graph_.points[point].root;
      const auto group = groups.find(groups_.find(point));
      if (original_[point] && group != groups.end() &&
          (root == PointsToGraph::Root::kArgument || root == PointsToGraph::Root::kHost)) {
        group->second.on_caller = true;
      }
    }
    for (auto& [leader, group] : groups) {
      result_.groups.push_back(std::move(group));
    }
  }

  /// Sets each source's `first_reader`, by searching back from operators' inputs through containers and branches only.
  void find_first_readers() {
    std::vector<jit::Node*> readers(graph_.points.size(), nullptr);
    std::vector<jit::Node*> order = effects_.order;
    std::ranges::stable_partition(order, [&](const jit::Node* node) { return !effects_.is_dormant(node); });
    for (jit::Node* node : order) {
      for (const Operand& operand : effects_.of.at(node).operands) {
        if (operand.access == Access::kCopy || operand.access == Access::kOriginal) {
          pending_.push_back(graph_.point_of.at(operand.value()));
        }
      }
      while (!pending_.empty()) {
        const std::size_t point = pending_.back();
        pending_.pop_back();
        if (readers[point] == nullptr) {
          readers[point] = node;
          for (const PointsToGraph::Edge& edge : graph_.points[point].from) {
            if (edge.operand == nullptr) {
              pending_.push_back(edge.point);
            }
          }
        }
      }
    }
    for (std::size_t source = 0; source < graph_.sources.size(); ++source) {
      result_.sources[source].first_reader = readers[graph_.sources[source].point];
    }
  }

  const Program& program_;
  Effects& effects_;
  const AliasAnalysis& aliases_;
  const PointsToGraph& graph_;
  DisjointSets groups_;
  std::vector<bool> original_;
  std::vector<PointsToGraph::Root> container_roots_;
  std::vector<std::size_t> pending_;
  std::unordered_set<std::size_t> identified_;
  CopyRules result_;
};

}  // namespace

CopyRules find_copy_rules(const Program& program, Effects& effects, const AliasAnalysis& aliases) {
  return CopyRuleFinder(program, effects, aliases).run();
}

bool copy_holds(const AnalyzedProgram& method, const jit::Value* value, const jit::Node* made, const jit::Node* user) {
  const std::size_t first = method.effects.of.at(made).position;
  std::size_t last = method.effects.of.at(user).position - 1;
  for (const jit::Node* outer = enclosing(user); outer != nullptr && method.effects.of.at(outer).position >= first;
       outer = enclosing(outer)) {
    if (outer->kind() == prim::Loop) {
      last = method.effects.of.at(outer).end;
    }
  }
  return !outdated_within(method, value, first, last);
}

jit::Node* transfer_point(const AnalyzedProgram& method, const jit::Value* value, jit::Node* user) {
  if (!is_one_tensor(value->type()) || value->node()->kind() == prim::Uninitialized ||
      method.effects.is_dormant(user)) {
    return user;
  }
  // A branch's or loop's result may be Uninitialized after an early exit, so its transfer stays inside the user's `if`.
  const bool may_be_unset =
      !value->node()->blocks().empty() || (value->node()->kind() == prim::Param && enclosing(value->node()) != nullptr);
  jit::Node* point = user;
  for (jit::Node* inner = user; inner->owningBlock() != value->node()->owningBlock();) {
    jit::Node* outer = inner->owningBlock()->owningNode();
    if (outer == nullptr || (outer->kind() == prim::If && may_be_unset)) {
      break;
    }
    if (outer->kind() == prim::Loop) {
      if (outdated_within(method, value, method.effects.of.at(outer).position, method.effects.of.at(outer).end)) {
        break;
      }
      point = outer;
    }
    inner = outer;
  }
  return point;
}

}  // namespace cleave
