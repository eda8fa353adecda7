#include "alias/effects.h"

#include <algorithm>

#include "alias/operators.h"
#include "ir/values.h"

namespace cleave {
namespace {

bool is_write(const c10::AliasInfo* info) {
  return info != nullptr && (info->isWrite() || std::ranges::any_of(info->containedTypes(), &c10::AliasInfo::isWrite));
}

/// Code that Cleave cannot see into, which counts as having side effects, may also write to what a container holds.
Write kind_of_write(const jit::Node* node, const jit::Value* target) {
  if (target->mustBeNone()) {
    return Write::kNone;
  }
  const bool is_opaque = node->hasSideEffects() && node->kind() != prim::SetAttr;
  return is_one_tensor(target->type()) || computes_on_tensors(node) || is_opaque ? Write::kData : Write::kContainer;
}

/// Whether a node cannot move into a stage's function. A function typed on a module's class does not survive a clone, a
/// `with` must open and close in one function, and the executor looks for an autocast object's settings there too.
bool must_stay_in_method(const jit::Node* node) {
  const auto touches_module = [](const jit::Value* value) { return is_module(value->type()) || is_autocast(value); };
  return node->kind() == prim::Enter || node->kind() == prim::Exit ||
         std::ranges::any_of(node->inputs(), touches_module) || std::ranges::any_of(node->outputs(), touches_module);
}

/// Autograd follows a transfer back to its source, so the tensors at both ends of its graph stay where they are. Only
/// the gradients that it starts from must come to the outputs.
Access access_for_gradient(const jit::Node* node, std::size_t input) {
  const std::size_t start = node->kind() == aten::backward ? 1 : 2;
  if (input == start) {
    return Access::kCopy;
  }
  return input == 0 && !node->input(start)->mustBeNone() ? Access::kOriginal : Access::kAsItIs;
}

class EffectFinder {
 public:
  explicit EffectFinder(const Program& program) : program_(program), host_only_(program.host_only_arguments) {
    effects_.constants = propagate_constants(program);
    effects_.may_overlap = program.has_expanded_argument || program.may_have_other_strides;
  }

  Effects run() && {
    visit(program_.graph->block());
    return std::move(effects_);
  }

 private:
  void visit(jit::Block* block) {
    for (jit::Node* node : block->nodes()) {
      if (node->kind() == prim::Constant) {
        note_source(node->output(), jit::toIValue(node->output()).value_or(c10::IValue()), /*constant=*/true);
      } else if (node->outputs().size() == 1 && program_.attributes.contains(node->output())) {
        note_source(node->output(), program_.attributes.at(node->output()).value, /*constant=*/false);
      } else if (is_task(program_, node)) {
        effects_.order.push_back(node);
        Effect effect = effect_of(node);
        effect.position = effects_.order.size();
        for (jit::Block* inner : node->blocks()) {
          visit(inner);
        }
        effect.end = effects_.order.size();
        effects_.of[node] = std::move(effect);
        spread_host_only(node);
        note_host_tensors(node);
        effects_.takes_gradients |= takes_gradient(node);
        effects_.may_overlap |= makes_overlapping_view(node);
      }
    }
  }

  void note_source(const jit::Value* value, const c10::IValue& content, bool constant) {
    if (constant && content.isTensor() && is_plain(content.toTensor()) && content.toTensor().dim() == 0 &&
        content.toTensor().is_cpu()) {
      effects_.host_scalars.insert(value);
    }
    if (holds_tensors(value->type())) {
      for_each_tensor(content, [&](const at::Tensor& tensor) {
        if (!is_plain(tensor)) {
          host_only_.insert(value);
        }
      });
    }
  }

  Effect effect_of(jit::Node* node) {
    Effect effect{.operands = operands_of(node, effects_.constants)};
    if (!node->blocks().empty()) {
      effect.kind = TaskKind::kRegion;
      return effect;
    }
    effect.side_effects = node->hasSideEffects();
    if (must_stay_in_method(node)) {
      effect.kind = TaskKind::kGlue;
    } else if (node->kind() == prim::NumToTensor || is_host_arithmetic(node, effect)) {
      if (is_tensor(node->output()->type())) {
        effects_.host_scalars.insert(node->output());
      }
    } else if (computes_on_tensors(node) || (node->kind() == prim::CallMethod && has_tensors(effect))) {
      effect.kind = TaskKind::kCompute;
      effect.random = node->isNondeterministic();
      effect.draws = draws_randomly(node, effects_.constants);
      effect.on_caller = runs_on_host_only(node) || takes_host_only(effect);
      choose_access(node, effect);
    }
    return effect;
  }

  void choose_access(const jit::Node* node, Effect& effect) const {
    effect.consumes = consumes_its_input(node, effect);
    for (Operand& operand : effect.operands) {
      const jit::Value* value = operand.value();
      const bool direct = operand.holder == node;
      if (!holds_tensors(value->type()) || value->mustBeNone()) {
        continue;
      }
      if (takes_gradient(node)) {
        operand.access = access_for_gradient(node, operand.argument());
      } else if ((operand.is_written() && !effect.consumes) ||
                 (depends_on_layout(node) && direct && operand.offset == 0)) {
        operand.access = Access::kOriginal;
      } else if (effect.on_caller || (direct && takes_host_tensor(node, operand.offset))) {
        operand.access = Access::kHost;
      } else if (!effects_.host_scalars.contains(value) ||
                 !(direct ? takes_host_scalar(node, operand.offset) : is_fused(node->kind().toQualString()))) {
        operand.access = Access::kCopy;
      }
    }
  }

  [[nodiscard]] bool consumes_its_input(const jit::Node* node, const Effect& effect) const {
    if (effect.operands.empty() || !effect.operands[0].is_written() || node->outputs().size() != 1 ||
        effect.on_caller ||
        std::ranges::count_if(effect.operands, [](const Operand& each) { return each.is_written() || each.viewed; }) !=
            1 ||
        is_undeclared(node) || depends_on_layout(node)) {
      return false;
    }
    const jit::Value* target = effect.operands[0].value();
    const auto producer = effects_.of.find(target->node());
    if (!is_tensor(target->type()) || target->node()->owningBlock() != node->owningBlock() ||
        producer == effects_.of.end() || producer->second.kind != TaskKind::kCompute ||
        !(producer->second.consumes || std::ranges::none_of(producer->second.operands, &Operand::viewed))) {
      return false;
    }
    return std::ranges::all_of(target->uses(), [&](const jit::Use& use) {
      return (use.user == node && use.offset == 0) || is_earlier_plain_read(use, target);
    });
  }

  /// Whether `use` only reads `target`, before the node being visited: later nodes have no entry in `effects_` yet.
  [[nodiscard]] bool is_earlier_plain_read(const jit::Use& use, const jit::Value* target) const {
    const jit::Node* user = is_argument_list(use.user) ? use.user->output()->uses()[0].user : use.user;
    const auto found = effects_.of.find(user);
    if (found == effects_.of.end() || depends_on_layout(user) || asks_for_identity(user)) {
      return false;
    }
    const Effect& effect = found->second;
    const bool shares = std::ranges::any_of(effect.operands, [&](const Operand& operand) {
      return operand.is_written() || (operand.viewed && operand.value() == target);
    });
    const bool is_query = effect.kind == TaskKind::kHost && !effect.side_effects &&
                          std::ranges::none_of(user->outputs(), [](auto* each) { return holds_tensors(each->type()); });
    return !shares && (effect.kind == TaskKind::kCompute || is_query);
  }

  [[nodiscard]] bool is_host_arithmetic(const jit::Node* node, const Effect& effect) const {
    return is_scalar_arithmetic(node) && has_tensors(effect) &&
           std::ranges::all_of(effect.operands, [&](const Operand& operand) {
             return !holds_tensors(operand.value()->type()) || effects_.host_scalars.contains(operand.value());
           });
  }

  static bool has_tensors(const Effect& effect) {
    return std::ranges::any_of(effect.operands,
                               [](const Operand& operand) { return holds_tensors(operand.value()->type()); });
  }

  [[nodiscard]] bool takes_host_only(const Effect& effect) const {
    return std::ranges::any_of(effect.operands, [&](const Operand& each) { return host_only_.contains(each.value()); });
  }

  /// Whatever is made from a quantized or sparse tensor is one too, until an operator makes it plain again.
  void spread_host_only(jit::Node* node) {
    const Effect& effect = effects_.of.at(node);
    bool special =
        effect.kind == TaskKind::kCompute ? effect.on_caller && !returns_plain_tensors(node) : takes_host_only(effect);
    for (const jit::Block* block : node->blocks()) {
      special = special || std::ranges::any_of(block->outputs(), [&](auto* each) { return host_only_.contains(each); });
    }
    for (const jit::Value* output : node->outputs()) {
      if (special && holds_tensors(output->type())) {
        host_only_.insert(output);
      }
    }
  }

  void note_host_tensors(const jit::Node* node) {
    for (std::size_t i = 0; i < node->outputs().size(); ++i) {
      const auto gives_one = [&](const jit::Block* block) {
        const jit::Value* value = block->outputs()[i];
        return effects_.host_tensors.contains(value) || value->node()->kind() == prim::Uninitialized;
      };
      if (makes_host_tensor(node, i) || (node->kind() == prim::If && std::ranges::all_of(node->blocks(), gives_one))) {
        effects_.host_tensors.insert(node->output(i));
      }
    }
  }

  const Program& program_;
  Effects effects_;
  std::unordered_set<const jit::Value*> host_only_;
};

}  // namespace

std::vector<Operand> operands_of(jit::Node* node, const KnownConstants& constants) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const bool undeclared = is_undeclared(node);
  const bool returns_alias = schema != nullptr && std::ranges::any_of(schema->returns(), [](const auto& result) {
                               return result.alias_info() != nullptr;
                             });
  std::vector<Operand> operands;
  for (std::size_t i = 0; i < node->inputs().size(); ++i) {
    const c10::AliasInfo* info =
        schema != nullptr && i < schema->arguments().size() ? schema->arguments()[i].alias_info() : nullptr;
    Operand operand{node, i};
    if (holds_mutables(node->input(i)->type())) {
      const bool is_receiver = i == 0 && (node->kind() == prim::SetAttr || node->kind() == prim::CallMethod);
      operand.updates_statistics = secretly_writes(node, i);
      operand.is_idle = operand.updates_statistics && !updates_statistics(node, constants);
      if (undeclared || is_receiver || is_write(info) || operand.updates_statistics) {
        operand.write = kind_of_write(node, node->input(i));
      }
      operand.viewed = undeclared || (returns_alias && info != nullptr) || secretly_aliases(node, i);
    }
    jit::Node* list = node->input(i)->node();
    if (!is_argument_list(list)) {
      operands.push_back(operand);
      continue;
    }
    for (std::size_t element = 0; element < list->inputs().size(); ++element) {
      operands.push_back({list, element, Access::kAsItIs, Write::kNone, operand.viewed});
    }
  }
  return operands;
}

std::vector<std::size_t> device_inputs(const jit::Node* node, const Effect& effect) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const bool follows_a_tensor =
      std::ranges::any_of(effect.operands, [](const Operand& operand) { return operand.access != Access::kAsItIs; });
  std::vector<std::size_t> inputs;
  for (std::size_t i = 0; schema != nullptr && i < std::min(schema->arguments().size(), node->inputs().size()); ++i) {
    const c10::TypePtr& type = schema->arguments()[i].type();
    const c10::TypePtr& bare = type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
    if (bare->kind() == c10::TypeKind::DeviceObjType && !(follows_a_tensor && node->input(i)->mustBeNone())) {
      inputs.push_back(i);
    }
  }
  return inputs;
}

Effects find_effects(const Program& program) {
  return EffectFinder(program).run();
}

}  // namespace cleave
