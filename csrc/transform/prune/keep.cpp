#include "transform/prune/keep.h"

#include <algorithm>
#include <unordered_set>

#include "analysis/operators.h"
#include "analysis/values.h"
#include "transform/prune/inputs.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

/// The original arguments that the pruned module does not take.
std::vector<NeedId> dropped_arguments(const Study& study) {
  std::vector<NeedId> dropped;
  for (const jit::Value* argument : study.program.graph->inputs().slice(1)) {
    const auto gives = [&](const Mark& mark) {
      return mark.is_argument() && mark.place.sites[0].values[0] == argument;
    };
    if (!study.marks.inputs.empty() && std::ranges::none_of(study.marks.inputs, gives)) {
      dropped.push_back(study.id(argument));
    }
  }
  return dropped;
}

/// Whoever made the inputs has made these draws, and left the generator where the next one starts.
std::span<const Needs::Draw> draws_made(const Study& study) {
  NeedSet head(study.needs.items.size(), false);
  spread(study.needs.needs, study.probes(study.marks.inputs), head);
  std::span<const Needs::Draw> draws = study.needs.draws;
  while (!draws.empty() && !head[study.id(draws.back().node)]) {
    draws = draws.first(draws.size() - 1);
  }
  return draws;
}

/// What a side effect must do without, beside the `ids` of what is missing.
std::vector<NeedId> off_limits(const Study& study, std::vector<NeedId> ids, const std::vector<std::string>& reserved) {
  for (const auto& [key, slot] : study.needs.slots) {
    const std::string& path = slot.attribute.path;
    const auto covers = [&](const std::string& each) { return path == each || is_under(path, each); };
    if (!slot.attribute.value.isModule() && is_weight(slot.attribute.value) && std::ranges::none_of(reserved, covers)) {
      ids.push_back(slot.id);
    }
  }
  for_each_node(study.program.graph->block(), [&](const jit::Node* node) {
    const auto effect = study.effects.of.find(node);
    if (effect != study.effects.of.end()
            ? effect->second.draws
            : node->kind() == prim::Constant && !study.effects.host_scalars.contains(node->output()) &&
                  is_weight(jit::toIValue(node->output()).value_or(c10::IValue()))) {
      ids.push_back(study.id(node));
    }
  });
  return ids;
}

bool writes_outside(const Study& study, const jit::Node* node, const Effect& effect) {
  return std::ranges::any_of(effect.operands, [&](const Operand& operand) {
    const auto is_outside = [&](LocationId each) { return study.locations.owner(each) != Flow::Root::kLocal; };
    return operand.written && !secretly_writes(node, operand.offset) &&
           std::ranges::any_of(study.locations.written(effect, operand), is_outside);
  });
}

std::vector<NeedId> side_effects(const Study& study) {
  std::size_t end = 0;
  for (const NeedId probe : study.probes(study.marks.outputs)) {
    const jit::Node* node = study.needs.items[probe].node;
    const jit::Node* loop = outermost_loop(node);
    end = std::max(end, loop == nullptr ? study.position(node) : study.effects.of.at(loop).end);
  }
  const std::vector<NeedId> cuts = study.probes(study.marks.inputs);
  const std::unordered_set<NeedId> is_cut(cuts.begin(), cuts.end());
  std::vector<NeedId> ids;
  for (const jit::Node* node : study.effects.order) {
    const Effect& effect = study.effects.of.at(node);
    const bool writes = node->kind() == prim::SetAttr
                            ? is_module(node->input(0)->type()) || writes_outside(study, node, effect)
                            : writes_outside(study, node, effect);
    // After the end, the gradient mode must still be put back, and another mode may update what the next call reads.
    const bool in_time = effect.position <= end || node->kind() == c10::Symbol::aten("set_grad_enabled") ||
                         (writes && study.effects.is_dormant(node));
    const bool shows = writes || communicates(node) || (effect.side_effects && node->kind() != prim::SetAttr);
    if (shows && in_time && !is_cut.contains(study.id(node))) {
      ids.push_back(study.id(node));
    }
  }
  return ids;
}

}  // namespace

NeedSet choose_kept(const Study& study, Places& places, const std::vector<std::string>& reserved) {
  NeedSet kept(study.needs.items.size(), false);
  std::vector<NeedId> missing = dropped_arguments(study);
  for (const Needs::Draw& draw : draws_made(study)) {
    kept[draw.history] = true;
    missing.push_back(study.id(draw.node));
  }
  spread(study.needs.needs, study.probes(study.marks.outputs), kept);
  refuse_missing(study, kept, missing, places);

  NeedSet kept_or_lost = kept;
  spread(study.needs.needed_by, off_limits(study, missing, reserved), kept_or_lost);
  std::vector<NeedId> extras = side_effects(study);
  std::erase_if(extras, [&](NeedId id) { return kept_or_lost[id]; });
  spread(study.needs.needs, extras, kept);
  refuse_shared_memory(study, kept, places);
  return kept;
}

}  // namespace cleave
