#include <algorithm>
#include <unordered_set>

#include "alias/operators.h"
#include "ir/values.h"
#include "transform/prune/slice.h"

namespace cleave {
namespace {

/// The original arguments that the pruned module does not take.
std::vector<ItemId> dropped_arguments(const SliceContext& context) {
  std::vector<ItemId> dropped;
  for (const jit::Value* argument : context.program.graph->inputs().slice(1)) {
    const auto gives = [&](const Criterion& criterion) {
      return criterion.is_argument() && criterion.place.sites[0].values[0] == argument;
    };
    if (!context.criteria.inputs.empty() && std::ranges::none_of(context.criteria.inputs, gives)) {
      dropped.push_back(context.id(argument));
    }
  }
  return dropped;
}

/// The random draws up to the last that the new inputs depend on. Whoever computes those inputs has made them already.
std::span<const DependenceGraph::Draw> draws_made(const SliceContext& context) {
  ItemSet head(context.dependences.items.size(), false);
  add_reachable(context.dependences.needs, context.probes(context.criteria.inputs), head);
  std::span<const DependenceGraph::Draw> draws = context.dependences.draws;
  while (!draws.empty() && !head[context.id(draws.back().node)]) {
    draws = draws.first(draws.size() - 1);
  }
  return draws;
}

/// Adds the unreserved weights and the random draws to `ids`. A side effect that would pull one of them in is dropped.
std::vector<ItemId> off_limits(const SliceContext& context, std::vector<ItemId> ids,
                               const std::vector<std::string>& reserved) {
  for (const auto& [key, slot] : context.dependences.slots) {
    const std::string& path = slot.attribute.path;
    const auto covers = [&](const std::string& each) { return path == each || is_under(path, each); };
    if (!slot.attribute.value.isModule() && is_weight(slot.attribute.value) && std::ranges::none_of(reserved, covers)) {
      ids.push_back(slot.id);
    }
  }
  for_each_node(context.program.graph->block(), [&](const jit::Node* node) {
    const auto effect = context.effects.of.find(node);
    if (effect != context.effects.of.end()
            ? effect->second.draws
            : node->kind() == prim::Constant && !context.effects.host_scalars.contains(node->output()) &&
                  is_weight(jit::toIValue(node->output()).value_or(c10::IValue()))) {
      ids.push_back(context.id(node));
    }
  });
  return ids;
}

bool writes_outside(const SliceContext& context, const Effect& effect) {
  return std::ranges::any_of(effect.operands, [&](const Operand& operand) {
    const auto is_outside = [&](LocationId each) {
      return context.aliases.locations().owner(each) != PointsToGraph::Root::kLocal;
    };
    return operand.is_written() && !operand.updates_statistics &&
           std::ranges::any_of(context.aliases.locations().written(operand), is_outside);
  });
}

std::vector<ItemId> side_effects(const SliceContext& context) {
  std::size_t end = 0;
  for (const ItemId probe : context.probes(context.criteria.outputs)) {
    const jit::Node* node = context.dependences.items[probe].node;
    const jit::Node* loop = outermost_loop(node);
    end = std::max(end, loop == nullptr ? context.position(node) : context.effects.of.at(loop).end);
  }
  const std::vector<ItemId> cuts = context.probes(context.criteria.inputs);
  const std::unordered_set<ItemId> is_cut(cuts.begin(), cuts.end());
  std::vector<ItemId> ids;
  for (const jit::Node* node : context.effects.order) {
    const Effect& effect = context.effects.of.at(node);
    const bool assigns = node->kind() == prim::SetAttr && is_module(node->input(0)->type());
    const bool writes = assigns || writes_outside(context, effect);
    // Past the last output, keep only what restores the grad mode, and the writes that run in the module's other mode.
    const bool in_time = effect.position <= end || node->kind() == c10::Symbol::aten("set_grad_enabled") ||
                         (writes && context.effects.is_dormant(node));
    const bool shows = writes || communicates(node) || (effect.side_effects && node->kind() != prim::SetAttr);
    if (shows && in_time && !is_cut.contains(context.id(node))) {
      ids.push_back(context.id(node));
    }
  }
  return ids;
}

}  // namespace

ItemSet backward_slice(const SliceContext& context, Places& places, const std::vector<std::string>& reserved) {
  ItemSet kept(context.dependences.items.size(), false);
  std::vector<ItemId> missing = dropped_arguments(context);
  for (const DependenceGraph::Draw& draw : draws_made(context)) {
    kept[draw.history] = true;
    missing.push_back(context.id(draw.node));
  }
  add_reachable(context.dependences.needs, context.probes(context.criteria.outputs), kept);
  refuse_missing(context, kept, missing, places);

  ItemSet kept_or_lost = kept;
  add_reachable(context.dependences.needed_by, off_limits(context, missing, reserved), kept_or_lost);
  std::vector<ItemId> extras = side_effects(context);
  std::erase_if(extras, [&](ItemId id) { return kept_or_lost[id]; });
  add_reachable(context.dependences.needs, extras, kept);
  refuse_shared_memory(context, kept, places);
  return kept;
}

}  // namespace cleave
