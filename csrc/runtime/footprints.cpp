#include "runtime/footprints.h"

#include <algorithm>

#include "analysis/aliases.h"
#include "analysis/flow.h"
#include "analysis/operators.h"
#include "analysis/values.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

/// The steps as one graph again.
struct Whole {
  std::shared_ptr<jit::Graph> graph = std::make_shared<jit::Graph>();
  std::vector<jit::Value*> slots;
  std::unordered_map<const jit::Node*, std::size_t> step_of;
};

Whole join_steps(const Course& course, const jit::Module& split) {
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
  for (const Course::Slot& slot : course.slots) {
    whole.slots.push_back(slot.fixed        ? read(slot.value)
                          : slot.maker == 0 ? graph.addInput()->setType(slot.value->type())
                                            : nullptr);
  }
  for (std::size_t number = 1; number < course.steps.size(); ++number) {
    const Course::Step& step = course.steps[number];
    const jit::Node* const before = graph.return_node()->prev();
    const std::vector<jit::Value*> outputs = jit::insertGraph(
        graph, *step.graph, c10::fmap(step.inputs, [&](std::size_t slot) { return whole.slots[slot]; }));
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      whole.slots[step.outputs[i]] = outputs[i];
    }
    for (const jit::Node* node = before->next(); node != graph.return_node(); node = node->next()) {
      whole.step_of[node] = number;
    }
  }
  graph.registerOutput(whole.slots[course.steps.back().outputs[0]]);
  return whole;
}

bool is_observable(const jit::Node* node, const Effect& effect) {
  const bool is_harmless =
      node->kind() == prim::RaiseException || node->kind() == c10::aten::warn || node->kind() == prim::SetAttr;
  return effect.draws || effect.kind == TaskKind::kGlue || (effect.side_effects && !is_harmless);
}

enum class Write : std::uint8_t { kNone, kContainer, kData };

Write write_of(const jit::Node* node, const Operand& operand, const Settings& settings) {
  if (!operand.written || (secretly_writes(node, operand.offset) && !updates_statistics(node, settings))) {
    return Write::kNone;
  }
  if (node->kind() == c10::aten::set_data && operand.value()->node() == node->prev()) {
    return Write::kNone;  // It gives other memory to a tensor that nothing has seen yet.
  }
  const bool writes_data = is_one_tensor(operand.value()->type()) || operand.access != Access::kAsItIs;
  return writes_data ? Write::kData : Write::kContainer;
}

/// Follows the flow of memory, which is finer than families: a list has the family of every tensor in it.
class Tracer {
 public:
  explicit Tracer(Flow flow) : flow_(std::move(flow)), origins_(flow_.points.size()), heirs_(flow_.points.size()) {
    for (std::size_t point = 0; point < flow_.points.size(); ++point) {
      for (const Flow::Edge& edge : flow_.points[point].from) {
        origins_[point].push_back(edge.point);
        heirs_[edge.point].push_back(point);
      }
    }
  }

  using Points = std::unordered_set<std::size_t>;

  [[nodiscard]] Points origins_of(const jit::Value* target, Write write) const {
    return closure({flow_.point_of.at(target)}, origins_, write);
  }

  [[nodiscard]] Points heirs_of(Points origins, Write write) const {
    return closure(std::move(origins), heirs_, write);
  }

  [[nodiscard]] bool has(const Points& points, const jit::Value* value) const {
    return flow_.point_of.contains(value) && points.contains(flow_.point_of.at(value));
  }

  [[nodiscard]] bool outlasts_the_call(const Points& origins) const {
    return std::ranges::any_of(origins, [&](std::size_t point) {
      return flow_.points[point].root == Flow::Root::kArgument || flow_.points[point].root == Flow::Root::kState;
    });
  }

 private:
  [[nodiscard]] Points closure(Points found, const std::vector<std::vector<std::size_t>>& edges, Write write) const {
    for (std::vector<std::size_t> pending(found.begin(), found.end()); !pending.empty();) {
      const std::size_t point = pending.back();
      pending.pop_back();
      for (const std::size_t next : edges[point]) {
        if ((write == Write::kData || !flow_.points[next].is_tensor) && found.insert(next).second) {
          pending.push_back(next);
        }
      }
    }
    return found;
  }

  Flow flow_;
  std::vector<std::vector<std::size_t>> origins_;
  std::vector<std::vector<std::size_t>> heirs_;
};

class FootprintFinder {
 public:
  FootprintFinder(const Course& course, const jit::Module& split)
      : course_(course),
        whole_(join_steps(course, split)),
        program_{"forward", whole_.graph, find_attributes(*whole_.graph, split._ivalue())},
        effects_(find_effects(program_)),
        aliases_(trace_aliases(program_, effects_)),
        tracer_(trace_flow(program_, effects_)) {}

  Footprints run() && {
    result_.steps.resize(course_.steps.size());
    for (std::size_t slot = 0; slot < course_.slots.size(); ++slot) {
      if (const std::optional<std::size_t> family = family_of(whole_.slots[slot])) {
        result_.family_of[course_.slots[slot].value] = *family;
      }
    }
    std::size_t number = 0;
    for (const jit::Node* node : effects_.order) {
      number = enclosing(node) == nullptr ? whole_.step_of.at(node) : number;
      if (!effects_.is_dormant(node) && !asks_for_device(node)) {
        visit(node, number);
      }
    }
    for (auto& [key, origins] : written_) {
      const auto [step, family, write] = key;
      const Tracer::Points changed = tracer_.heirs_of(std::move(origins), write);
      std::set<const jit::Value*>& values = result_.steps[step].changed[family];
      for (std::size_t slot = 0; slot < course_.slots.size(); ++slot) {
        if (tracer_.has(changed, whole_.slots[slot])) {
          values.insert(course_.slots[slot].value);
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
    Footprints::Step& step = result_.steps[number];
    step.is_observable = step.is_observable || is_observable(node, effect);
    step.uses_module = step.uses_module || effect.kind == TaskKind::kGlue;
    for (const jit::Value* output : node->outputs()) {
      if (const std::optional<std::size_t> family = family_of(output)) {
        step.families.try_emplace(*family, false);
      }
    }
    for (const Operand& operand : effect.operands) {
      const std::optional<std::size_t> family = family_of(operand.value());
      if (!family) {
        continue;
      }
      step.families.try_emplace(*family, false);
      const Write write = write_of(node, operand, effects_.settings);
      const Tracer::Points origins =
          write == Write::kNone ? Tracer::Points() : tracer_.origins_of(operand.value(), write);
      const bool lasts = tracer_.outlasts_the_call(origins);
      const auto is_origin = [&](std::size_t slot) { return tracer_.has(origins, whole_.slots[slot]); };
      if (!lasts && (origins.empty() || std::ranges::none_of(course_.steps[number].inputs, is_origin))) {
        continue;
      }
      step.families[*family] = true;
      if (lasts) {
        result_.lasting.insert(*family);
      }
      if (!effect.consumes) {
        written_[{number, *family, write}].insert(origins.begin(), origins.end());
      }
    }
  }

  const Course& course_;
  Whole whole_;
  Program program_;
  Effects effects_;
  Aliases aliases_;
  Tracer tracer_;
  std::map<std::tuple<std::size_t, std::size_t, Write>, Tracer::Points> written_;  ///< By step and family.
  Footprints result_;
};

}  // namespace

Footprints footprints_of(const Course& course, const jit::Module& split) {
  return FootprintFinder(course, split).run();
}

}  // namespace cleave
