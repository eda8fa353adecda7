#include "transform/pipeline/mod_ref.h"

#include <algorithm>

#include "alias/copy_rules.h"
#include "alias/operators.h"
#include "alias/points_to.h"
#include "ir/values.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

/// The segments as one graph again.
struct Whole {
  std::shared_ptr<jit::Graph> graph = std::make_shared<jit::Graph>();
  std::vector<jit::Value*> slots;
  std::unordered_map<const jit::Node*, std::size_t> segment_of;
};

Whole join_segments(const ExecutionPlan& execution, const jit::Module& split) {
  Whole whole;
  jit::Graph& graph = *whole.graph;
  jit::Value* const self = graph.addInput()->setType(split.type());
  std::unordered_map<const jit::Value*, jit::Value*> reads;
  const std::function<jit::Value*(jit::Value*)> read = [&](jit::Value* value) {
    if (value->node()->kind() != prim::Param && !reads.contains(value)) {
      jit::Value* const own = graph.appendNode(graph.createClone(value->node(), read))->output();
      reads[value] = own;
    }
    return value->node()->kind() == prim::Param ? self : reads.at(value);
  };
  for (const ExecutionPlan::Slot& slot : execution.slots) {
    whole.slots.push_back(slot.fixed        ? read(slot.value)
                          : slot.maker == 0 ? graph.addInput()->setType(slot.value->type())
                                            : nullptr);
  }
  for (std::size_t number = 1; number < execution.segments.size(); ++number) {
    const ExecutionPlan::Segment& segment = execution.segments[number];
    const jit::Node* const before = graph.return_node()->prev();
    const std::vector<jit::Value*> outputs = jit::insertGraph(
        graph, *segment.graph, c10::fmap(segment.inputs, [&](std::size_t slot) { return whole.slots[slot]; }));
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      whole.slots[segment.outputs[i]] = outputs[i];
    }
    for (const jit::Node* node = before->next(); node != graph.return_node(); node = node->next()) {
      whole.segment_of[node] = number;
    }
  }
  graph.registerOutput(whole.slots[execution.segments.back().outputs[0]]);
  return whole;
}

bool is_observable(const jit::Node* node, const Effect& effect) {
  const bool is_harmless =
      node->kind() == prim::RaiseException || node->kind() == c10::aten::warn || node->kind() == prim::SetAttr;
  return effect.draws || effect.kind == TaskKind::kGlue || (effect.side_effects && !is_harmless);
}

enum class WriteKind : std::uint8_t { kNone, kContainer, kData };

WriteKind write_of(const jit::Node* node, const Operand& operand, const KnownConstants& constants) {
  if (!operand.written || (secretly_writes(node, operand.offset) && !updates_statistics(node, constants))) {
    return WriteKind::kNone;
  }
  if (node->kind() == c10::aten::set_data && operand.value()->node() == node->prev()) {
    return WriteKind::kNone;  // It gives other memory to a tensor that nothing has seen yet.
  }
  const bool writes_data = is_one_tensor(operand.value()->type()) || operand.access != Access::kAsItIs;
  return writes_data ? WriteKind::kData : WriteKind::kContainer;
}

/// Follows the flow of memory, which is finer than families: a list has the family of every tensor in it.
class Tracer {
 public:
  explicit Tracer(PointsToGraph flow)
      : flow_(std::move(flow)), origins_(flow_.points.size()), heirs_(flow_.points.size()) {
    for (std::size_t point = 0; point < flow_.points.size(); ++point) {
      for (const PointsToGraph::Edge& edge : flow_.points[point].from) {
        origins_[point].push_back(edge.point);
        heirs_[edge.point].push_back(point);
      }
    }
  }

  using Points = std::unordered_set<std::size_t>;

  [[nodiscard]] Points origins_of(const jit::Value* target, WriteKind write) const {
    return closure({flow_.point_of.at(target)}, origins_, write);
  }

  [[nodiscard]] Points heirs_of(Points origins, WriteKind write) const {
    return closure(std::move(origins), heirs_, write);
  }

  [[nodiscard]] bool has(const Points& points, const jit::Value* value) const {
    return flow_.point_of.contains(value) && points.contains(flow_.point_of.at(value));
  }

  [[nodiscard]] bool outlasts_the_call(const Points& origins) const {
    return std::ranges::any_of(origins, [&](std::size_t point) {
      return flow_.points[point].root == PointsToGraph::Root::kArgument ||
             flow_.points[point].root == PointsToGraph::Root::kState;
    });
  }

 private:
  [[nodiscard]] Points closure(Points found, const std::vector<std::vector<std::size_t>>& edges,
                               WriteKind write) const {
    for (std::vector<std::size_t> pending(found.begin(), found.end()); !pending.empty();) {
      const std::size_t point = pending.back();
      pending.pop_back();
      for (const std::size_t next : edges[point]) {
        if ((write == WriteKind::kData || !flow_.points[next].is_tensor) && found.insert(next).second) {
          pending.push_back(next);
        }
      }
    }
    return found;
  }

  PointsToGraph flow_;
  std::vector<std::vector<std::size_t>> origins_;
  std::vector<std::vector<std::size_t>> heirs_;
};

class ModRefFinder {
 public:
  ModRefFinder(const ExecutionPlan& execution, const jit::Module& split)
      : execution_(execution),
        whole_(join_segments(execution, split)),
        program_{"forward", whole_.graph, find_attributes(*whole_.graph, split._ivalue())},
        effects_(find_effects(program_)),
        aliases_(trace_aliases(program_, effects_)),
        tracer_(trace_flow(program_, effects_)) {}

  ModRefSummary run() && {
    result_.segments.resize(execution_.segments.size());
    for (std::size_t slot = 0; slot < execution_.slots.size(); ++slot) {
      if (const std::optional<std::size_t> family = family_of(whole_.slots[slot])) {
        result_.family_of[execution_.slots[slot].value] = *family;
      }
    }
    std::size_t number = 0;
    for (const jit::Node* node : effects_.order) {
      number = enclosing(node) == nullptr ? whole_.segment_of.at(node) : number;
      if (!effects_.is_dormant(node) && !asks_for_device(node)) {
        visit(node, number);
      }
    }
    for (auto& [key, origins] : written_) {
      const auto [segment, family, write] = key;
      const Tracer::Points changed = tracer_.heirs_of(std::move(origins), write);
      std::set<const jit::Value*>& values = result_.segments[segment].changed[family];
      for (std::size_t slot = 0; slot < execution_.slots.size(); ++slot) {
        if (tracer_.has(changed, whole_.slots[slot])) {
          values.insert(execution_.slots[slot].value);
        }
      }
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::optional<std::size_t> family_of(const jit::Value* value) const {
    const auto found = aliases_.family_of.find(value);
    const bool matters = found != aliases_.family_of.end() && aliases_.families[found->second].mutated;
    return matters ? std::optional(found->second) : std::nullopt;
  }

  void visit(const jit::Node* node, std::size_t number) {
    const Effect& effect = effects_.of.at(node);
    ModRefSummary::Segment& segment = result_.segments[number];
    segment.is_observable = segment.is_observable || is_observable(node, effect);
    segment.uses_module = segment.uses_module || effect.kind == TaskKind::kGlue;
    for (const jit::Value* output : node->outputs()) {
      if (const std::optional<std::size_t> family = family_of(output)) {
        segment.families.try_emplace(*family, false);
      }
    }
    for (const Operand& operand : effect.operands) {
      const std::optional<std::size_t> family = family_of(operand.value());
      if (!family) {
        continue;
      }
      segment.families.try_emplace(*family, false);
      const WriteKind write = write_of(node, operand, effects_.constants);
      const Tracer::Points origins =
          write == WriteKind::kNone ? Tracer::Points() : tracer_.origins_of(operand.value(), write);
      const bool lasts = tracer_.outlasts_the_call(origins);
      const auto is_origin = [&](std::size_t slot) { return tracer_.has(origins, whole_.slots[slot]); };
      if (!lasts && (origins.empty() || std::ranges::none_of(execution_.segments[number].inputs, is_origin))) {
        continue;
      }
      segment.families[*family] = true;
      if (lasts) {
        result_.lasting.insert(*family);
      }
      if (!effect.consumes) {
        written_[{number, *family, write}].insert(origins.begin(), origins.end());
      }
    }
  }

  const ExecutionPlan& execution_;
  Whole whole_;
  Program program_;
  Effects effects_;
  Aliases aliases_;
  Tracer tracer_;
  std::map<std::tuple<std::size_t, std::size_t, WriteKind>, Tracer::Points> written_;  ///< By segment and family.
  ModRefSummary result_;
};

}  // namespace

ModRefSummary summarize_mod_ref(const ExecutionPlan& execution, const jit::Module& split) {
  return ModRefFinder(execution, split).run();
}

}  // namespace cleave
