#include "transform/fuse/members.h"

#include <algorithm>

#include "ir/values.h"
#include "kernels/lowering.h"
#include "transform/fuse/kept.h"
#include "transform/fuse/layers.h"

namespace cleave {
namespace {

using Role = Member::Role;

bool is_real(const TensorInfo& tensor) {
  return tensor.dtype == "float32" || tensor.dtype == "float64" || tensor.dtype == "bfloat16" ||
         tensor.dtype == "float16";
}

bool suits_the_kernels(const Signature& signature) {
  const auto& [inputs, outputs] = signature;
  const auto is_taken = [](const TensorInfo& each) {
    return is_real(each) || each.dtype == "bool" || each.sizes.empty();
  };
  return outputs.size() == 1 && !outputs[0].sizes.empty() && is_taken(outputs[0]) &&
         std::ranges::all_of(inputs, is_taken) && (is_real(outputs[0]) || std::ranges::any_of(inputs, is_real));
}

/// A group's results are new tensors, so it cannot hold a write or a view that anything could tell from a copy. A batch
/// norm's update of its statistics is no such write: a recipe has the norm's mode as a literal.
bool has_no_visible_alias(const MethodAnalysis& method, const Effect& effect) {
  if (effect.follows_base) {
    return false;
  }
  return effect.consumes || std::ranges::none_of(effect.operands, [&](const Operand& operand) {
           return operand.is_written_now() || (operand.viewed && method.aliases.has_writers(operand.value()));
         });
}

std::optional<Member> member_of(const MethodAnalysis& method, jit::Node* node, const std::set<Signature>& signatures,
                                const Permit& permit) {
  // `masked_fill` has strides of its own, and is only for the scores of attention. The others came with the layers.
  constexpr std::array<std::string_view, 7> kOnlyWithLayers{"elu",         "softplus", "mish",      "hardswish",
                                                            "hardsigmoid", "relu6",    "leaky_relu"};
  const std::optional<Recipe::Operation> operation = as_operation_of_a_group(method, node);
  if (!operation || !std::ranges::all_of(signatures, suits_the_kernels) || operation->name() == "masked_fill" ||
      (!permit.may_pack && std::ranges::count(kOnlyWithLayers, operation->name()) > 0)) {
    return std::nullopt;
  }
  const std::optional<Expression> expression = lower({{*operation}, {0}});
  if (!expression) {
    return std::nullopt;
  }
  Member member{expression->norm ? Role::kNorm : Role::kElementwise};
  for (const auto& [inputs, outputs] : signatures) {
    member.shapes.insert(outputs[0].sizes);
  }
  return member;
}

/// Whether a task casts to its input's own dtype, and may be a group's output. Unfused that is free; fused, a copy.
bool is_idle_cast_that_leaves(const Analysis& analysis, const Model& sized, const Members& members, TaskId id) {
  const auto is_idle = [](const Signature& each) {
    return !each.first.empty() && each.first[0].dtype == each.second[0].dtype;
  };
  const auto stays = [&](const jit::Use& use) {
    const auto user = analysis.task_of.find(use.user);
    const std::optional<Member> other = user == analysis.task_of.end() ? std::nullopt : members[user->second];
    return other && other->role == Role::kElementwise;
  };
  const jit::use_list& uses = analysis.nodes[id]->output()->uses();
  return analysis.nodes[id]->kind() == aten::to && std::ranges::any_of(sized.signatures[id], is_idle) &&
         (uses.size() != 1 || !stays(uses[0]));
}

bool is_op(const jit::Node* node, std::string_view name) {
  const std::string_view own = node == nullptr || !node->kind().is_aten() ? "" : node->kind().toUnqualString();
  return own == name || (own.ends_with('_') && own.substr(0, own.size() - 1) == name);
}

jit::Node* only_user(const jit::Node* node) {
  return node != nullptr && node->output()->uses().size() == 1 ? node->output()->uses()[0].user : nullptr;
}

/// Matches `factor * sigmoid(...)`, where the sigmoid has no other use. Returns both nodes, or none.
std::vector<jit::Node*> gate(jit::Node* sigmoid, const jit::Value* factor) {
  jit::Node* product = is_op(sigmoid, "sigmoid") ? only_user(sigmoid) : nullptr;
  const bool matches = is_op(product, "mul") && std::ranges::count(product->inputs(), factor) == 1;
  return matches ? std::vector{sigmoid, product} : std::vector<jit::Node*>();
}

/// The nodes after a norm that fuse with it: x * sigmoid(layer_norm(x)), or swish after a group norm.
std::vector<jit::Node*> nodes_after(const jit::Node* norm) {
  if (norm->kind() == aten::layer_norm) {
    return gate(only_user(norm), norm->input(0));
  }
  if (is_op(only_user(norm), "silu")) {
    return {only_user(norm)};
  }
  const jit::use_list& uses = norm->output()->uses();
  return uses.size() != 2 ? std::vector<jit::Node*>()
                          : gate(uses[is_op(uses[0].user, "sigmoid") ? 0 : 1].user, norm->output());
}

/// The residual sum before a layer norm, which may have other users.
std::vector<jit::Node*> nodes_before(const Analysis& analysis, const Model& sized, jit::Node* norm) {
  jit::Node* sum = norm->input(0)->node();
  const auto adds_like_tensors = [](const Signature& each) {
    return each.first.size() == 2 && each.first[0] == each.first[1];
  };
  const bool matches = norm->kind() == aten::layer_norm && is_op(sum, "add") && analysis.task_of.contains(sum) &&
                       std::ranges::all_of(sized.signatures[analysis.task_of.at(sum)], adds_like_tensors);
  return matches ? std::vector{sum} : std::vector<jit::Node*>();
}

/// Sets `pattern` on the norm `id` and on the neighbours that fuse with it. Returns whether there are any.
bool mark_pattern(const Analysis& analysis, const Model& sized, TaskId id, Members& members) {
  jit::Node* norm = analysis.nodes[id];
  const auto is_free = [&](const jit::Node* node) {
    const std::optional<Member>& member = members[analysis.task_of.at(node)];
    return member && member->role == Role::kElementwise && member->pattern == kNone<TaskId> &&
           node->owningBlock() == norm->owningBlock();
  };
  bool found = false;
  for (std::vector<jit::Node*> nodes : {nodes_before(analysis, sized, norm), nodes_after(norm)}) {
    if (nodes.empty() || !std::ranges::all_of(nodes, is_free)) {
      continue;
    }
    found = true;
    nodes.push_back(norm);
    for (const jit::Node* node : nodes) {
      if (std::optional<Member>& member = members[analysis.task_of.at(node)]) {
        member->pattern = id;
      }
    }
  }
  return found;
}

}  // namespace

std::optional<Recipe::Operation> as_operation_of_a_group(const MethodAnalysis& method, jit::Node* node) {
  const Effect& effect = method.effects.of.at(node);
  if (effect.kind != TaskKind::kCompute || effect.on_caller || effect.draws || effect.side_effects ||
      !has_no_visible_alias(method, effect)) {
    return std::nullopt;
  }
  std::optional<Recipe::Operation> operation = operation_of(node);
  // With a rate of dropout that is no literal, it could draw on another call.
  const bool may_draw =
      operation && effect.random &&
      std::ranges::count(operation->operands, Recipe::Operand::Kind::kFloat, &Recipe::Operand::kind) > 0;
  return may_draw ? std::nullopt : operation;
}

Members find_members(const Analysis& analysis, const Model& sized, const Permits& permits) {
  Members members(analysis.graph.tasks.size());
  for (const MethodAnalysis& method : analysis.methods) {
    for (jit::Node* node : method.effects.order) {
      if (const TaskId id = analysis.task_of.at(node); permits[id].may_fuse && !sized.signatures[id].empty()) {
        members[id] = member_of(method, node, sized.signatures[id], permits[id]);
      }
    }
    mark_kept(analysis, method, sized, permits, members);
    mark_layers(analysis, method, sized, permits, members);
  }
  for (const TaskId id : members.ids()) {
    std::optional<Member>& member = members[id];
    if (!member) {
      continue;
    }
    member->constraint_class = permits[id].constraint_class;
    if (member->role == Role::kNorm && !mark_pattern(analysis, sized, id, members)) {
      member->is_worth_a_group = permits[id].may_pack && analysis.nodes[id]->kind() == aten::layer_norm;
      member->pattern = id;
    } else if (member->role == Role::kElementwise && is_idle_cast_that_leaves(analysis, sized, members, id)) {
      member.reset();
    }
  }
  return members;
}

bool can_leave_the_host(const Effects& effects, const jit::Node* node) {
  return std::ranges::none_of(effects.of.at(node).operands, [&](const Operand& operand) {
    return operand.access != Access::kAsItIs && effects.host_scalars.contains(operand.value());
  });
}

}  // namespace cleave
