#include "transform/fuse/kept.h"

#include <algorithm>

#include "ir/values.h"

namespace cleave {
namespace {

bool is_a_view(const Effect& effect) {
  return std::ranges::any_of(effect.operands, &Operand::viewed);
}

bool is_small_enough_to_keep(const Signature& signature) {
  constexpr Bytes kMostGrowth = 4;  // As from int8 to float32.
  constexpr Bytes kAlwaysSmall = 1 << 20;
  Bytes inputs = 0;
  for (const TensorInfo& input : signature.first) {
    inputs += input.bytes;
  }
  return signature.second.size() == 1 && !signature.second[0].sizes.empty() &&
         signature.second[0].bytes <= (kMostGrowth * inputs) + kAlwaysSmall;
}

}  // namespace

bool is_unwritten_weight(const MethodAnalysis& method, const jit::Value* value) {
  const auto attribute = method.program.attributes.find(value);
  const c10::IValue known = attribute == method.program.attributes.end() ? jit::toIValue(value).value_or(c10::IValue())
                                                                         : attribute->second.value;
  return known.isTensor() && known.toTensor().defined() && is_plain(known.toTensor()) &&
         !method.aliases.has_writers(value);
}

std::unordered_set<const jit::Node*> nodes_on_weights(const MethodAnalysis& method,
                                                      c10::function_ref<bool(const jit::Node*)> is_allowed) {
  using Kind = Recipe::Operand::Kind;
  std::unordered_set<AliasSetId> returned;
  for (const jit::Value* output : method.program.graph->outputs()) {
    returned.insert(method.aliases.alias_set(output));
  }
  std::unordered_set<const jit::Node*> nodes;
  for (jit::Node* node : method.effects.order) {
    const Effect& effect = method.effects.of.at(node);
    const auto is_weight_or_literal = [&](const Operand& each) {
      const jit::Value* value = each.value();
      return !holds_tensors(value->type()) || value->mustBeNone() || nodes.contains(value->node()) ||
             is_unwritten_weight(method, value);
    };
    if (!node->kind().is_aten() || node->outputs().size() != 1 || effect.random ||
        !std::ranges::all_of(effect.operands, is_weight_or_literal) || !is_allowed(node)) {
      continue;
    }
    const std::optional<Recipe::Operation> operation = as_operation_of_a_group(method, node);
    if (!operation || !node->getOperator().isC10Op()) {
      continue;
    }
    const Recipe alone{{*operation}, {0}};
    const jit::Value* result = node->output();
    const bool is_private = !method.aliases.has_writers(result) &&
                            !returned.contains(method.aliases.alias_set(result)) &&
                            (is_a_view(effect) || !method.aliases.is_external(result));
    if (is_private && alone.count(Kind::kTensor) > 0 && alone.count(Kind::kInt) + alone.count(Kind::kFloat) == 0) {
      nodes.insert(node);
    }
  }
  return nodes;
}

void mark_kept(const Analysis& analysis, const MethodAnalysis& method, const Model& sized, const Permits& permits,
               Members& members) {
  const auto is_allowed = [&](const jit::Node* node) {
    const TaskId id = analysis.task_of.at(node);
    return permits[id].may_fuse && permits[id].may_pack && !sized.signatures[id].empty() &&
           std::ranges::all_of(sized.signatures[id], is_small_enough_to_keep);
  };
  for (const jit::Node* node : nodes_on_weights(method, is_allowed)) {
    members[analysis.task_of.at(node)] = Member{Member::Role::kKept, !is_a_view(method.effects.of.at(node))};
  }
}

}  // namespace cleave
