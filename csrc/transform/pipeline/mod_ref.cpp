#include "transform/pipeline/mod_ref.h"

#include <algorithm>

#include "alias/operators.h"
#include "ir/values.h"

namespace cleave {
namespace {

/// All the segments joined into one graph again, so that alias analysis can see across them.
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
      node->kind() == prim::RaiseException || node->kind() == aten::warn || node->kind() == prim::SetAttr;
  return effect.draws || effect.kind == TaskKind::kGlue || (effect.side_effects && !is_harmless);
}

/// A split moves its results by `set_data` on a tensor that it has just made. Nothing can observe that write.
bool is_visible_write(const jit::Node* node, const Operand& operand) {
  return operand.is_written_now() && !(node->kind() == aten::set_data && operand.value()->node() == node->prev());
}

class ModRefFinder {
 public:
  ModRefFinder(const ExecutionPlan& execution, const jit::Module& split)
      : execution_(execution),
        whole_(join_segments(execution, split)),
        program_{"forward", whole_.graph, find_attributes(*whole_.graph, split._ivalue())},
        effects_(find_effects(program_)),
        aliases_(program_, effects_),
        graph_(aliases_.points_to()) {}

  ModRefSummary run() && {
    result_.segments.resize(execution_.segments.size());
    for (std::size_t slot = 0; slot < execution_.slots.size(); ++slot) {
      if (aliases_.has_writers(whole_.slots[slot])) {
        result_.set_of[execution_.slots[slot].value] = aliases_.alias_set(whole_.slots[slot]);
      }
    }
    std::size_t number = 0;
    for (const jit::Node* node : effects_.order) {
      if (enclosing(node) == nullptr) {
        number = whole_.segment_of.at(node);
      }
      if (!effects_.is_dormant(node) && !asks_for_device(node)) {
        visit(node, number);
      }
    }
    for (const auto& [key, origins] : written_) {
      const auto [segment, set, kind] = key;
      const Values changed = values_of(graph_.reached_from({origins.begin(), origins.end()}, kind));
      std::set<const jit::Value*>& values = result_.segments[segment].changed[set];
      for (std::size_t slot = 0; slot < execution_.slots.size(); ++slot) {
        if (changed.contains(whole_.slots[slot])) {
          values.insert(execution_.slots[slot].value);
        }
      }
    }
    return std::move(result_);
  }

 private:
  using Values = std::unordered_set<const jit::Value*>;

  [[nodiscard]] Values values_of(const PointsToGraph::Points& points) const {
    Values values;
    for (const std::size_t point : points) {
      values.insert(graph_.points[point].value);
    }
    return values;
  }

  void visit(const jit::Node* node, std::size_t number) {
    const Effect& effect = effects_.of.at(node);
    ModRefSummary::Segment& segment = result_.segments[number];
    segment.is_observable |= is_observable(node, effect);
    segment.uses_module |= effect.kind == TaskKind::kGlue;
    const auto note_read = [&](const jit::Value* value) {
      if (aliases_.has_writers(value)) {
        segment.accesses.sets.try_emplace(aliases_.alias_set(value), false);
      }
    };
    for (const jit::Value* output : node->outputs()) {
      note_read(output);
    }
    for (const Operand& operand : effect.operands) {
      note_read(operand.value());
      if (is_visible_write(node, operand)) {
        note_write(effect, operand, number);
      }
    }
  }

  /// A write counts only if its memory may come from outside the segment.
  void note_write(const Effect& effect, const Operand& operand, std::size_t number) {
    const PointsToGraph::Points origins = graph_.origins_of(operand.value(), operand.write);
    const Values sources = values_of(origins);
    const bool lasts = graph_.any_external(origins);
    const auto is_source = [&](std::size_t slot) { return sources.contains(whole_.slots[slot]); };
    if (!lasts && std::ranges::none_of(execution_.segments[number].inputs, is_source)) {
      return;
    }
    const AliasSetId set = aliases_.alias_set(operand.value());
    result_.segments[number].accesses.sets[set] = true;
    if (lasts) {
      result_.lasting.insert(set);
    }
    if (!effect.consumes) {
      written_[{number, set, operand.write}].insert(origins.begin(), origins.end());
    }
  }

  const ExecutionPlan& execution_;
  Whole whole_;
  Program program_;
  Effects effects_;
  AliasAnalysis aliases_;
  const PointsToGraph& graph_;
  /// The origins of what is written to, by segment, alias set and kind of write.
  std::map<std::tuple<std::size_t, AliasSetId, Write>, std::set<std::size_t>> written_;
  ModRefSummary result_;
};

}  // namespace

ModRefSummary summarize_mod_ref(const ExecutionPlan& execution, const jit::Module& split) {
  return ModRefFinder(execution, split).run();
}

}  // namespace cleave
