#include "transform/fuse/recipes.h"

#include <algorithm>
#include <cctype>

#include "ir/lists.h"
#include "ir/values.h"

namespace cleave {
namespace {

using Kind = Recipe::Operand::Kind;
using Translate = c10::function_ref<Recipe::Operand(jit::Value*)>;

Kind kind_of_input(const jit::Value* value) {
  return is_one_tensor(value->type())                      ? Kind::kTensor
         : value->type()->kind() == c10::TypeKind::IntType ? Kind::kInt
                                                           : Kind::kFloat;
}

std::optional<Recipe::Operand> constant_operand(const c10::IValue& known) {
  if (known.isDoubleList()) {
    return Recipe::Operand{.kind = Kind::kList, .items = c10::fmap(known.toListRef(), [](const c10::IValue& item) {
                                                  return Recipe::Operand{.literal = item};
                                                })};
  }
  const auto is_letter = [](unsigned char each) { return std::isalnum(each) != 0; };
  const bool fits = known.isInt() || known.isDouble() || known.isBool() || known.isIntList() ||
                    (known.isString() && std::ranges::all_of(known.toStringRef(), is_letter));
  return fits ? std::optional(Recipe::Operand{.literal = known}) : std::nullopt;
}

std::optional<Recipe::Operand> operand_for(jit::Value* value, bool may_be_optional, Translate translate) {
  if (value->mustBeNone()) {
    return Recipe::Operand();
  }
  if (is_argument_list(value->node())) {
    Recipe::Operand list{Kind::kList};
    for (jit::Value* item : value->node()->inputs()) {
      std::optional<Recipe::Operand> operand = operand_for(item, /*may_be_optional=*/false, translate);
      if (!operand || operand->kind == Kind::kList || operand->literal.isList()) {
        return std::nullopt;
      }
      list.items.push_back(*std::move(operand));
    }
    if (!std::ranges::all_of(list.items, [](const Recipe::Operand& each) { return each.literal.isInt(); })) {
      return list;
    }
    return Recipe::Operand{.literal =
                               c10::fmap(list.items, [](const Recipe::Operand& each) { return each.literal.toInt(); })};
  }
  if (const std::optional<c10::IValue> known = jit::toIValue(value); known && !known->isTensor()) {
    return constant_operand(*known);
  }
  const c10::TypeKind kind = value->type()->kind();
  const bool is_input = kind == c10::TypeKind::TensorType || kind == c10::TypeKind::IntType ||
                        kind == c10::TypeKind::FloatType || (may_be_optional && is_one_tensor(value->type()));
  return is_input ? std::optional(translate(value)) : std::nullopt;
}

std::optional<Recipe::Operation> translated(jit::Node* node, Translate translate) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr || node->outputs().empty() ||
      !std::ranges::all_of(node->outputs(), is_tensor, &jit::Value::type)) {
    return std::nullopt;
  }
  Recipe::Operation operation{c10::toString(schema->operator_name()), {}, node->outputs().size()};
  // A scripted layer's bias or statistics. Such a group has one output, and so can be `cleave::fused.optional`.
  constexpr std::array kWithOptionals{aten::conv1d,           aten::conv2d, aten::conv3d,    aten::conv_transpose1d,
                                      aten::conv_transpose2d, aten::linear, aten::batch_norm};
  const bool takes_optionals = std::ranges::count(kWithOptionals, node->kind()) > 0;
  for (jit::Value* input : node->inputs()) {
    std::optional<Recipe::Operand> operand = operand_for(input, takes_optionals, translate);
    if (!operand) {
      return std::nullopt;
    }
    operation.operands.push_back(*std::move(operand));
  }
  if (operation.op == "aten::to.prim_dtype") {  // TorchScript's own form, which the dispatcher lacks.
    operation.op = "aten::to.dtype";
    operation.operands.emplace_back();
  }
  return operation;
}

}  // namespace

std::optional<Recipe::Operation> operation_of(jit::Node* node) {
  return translated(node, [](jit::Value* value) { return Recipe::Operand{kind_of_input(value)}; });
}

jit::Node* reader_of(const jit::Use& use) {
  return is_argument_list(use.user) ? use.user->output()->uses()[0].user : use.user;
}

GroupCall call_of(const std::vector<jit::Node*>& nodes) {
  GroupCall call;
  const auto translate = [&](jit::Value* value) -> Recipe::Operand {
    if (const auto maker = std::ranges::find(nodes, value->node()); maker != nodes.end()) {
      return {Kind::kResult, static_cast<std::size_t>(maker - nodes.begin())};
    }
    const Kind kind = kind_of_input(value);
    std::vector<jit::Value*>& known = call.inputs[kind];
    const std::size_t index = std::ranges::find(known, value) - known.begin();
    if (index == known.size()) {
      known.push_back(value);
    }
    return {kind, index};
  };
  const auto is_inside = [&](const jit::Use& use) { return std::ranges::count(nodes, reader_of(use)) > 0; };
  for (jit::Node* node : nodes) {
    for (jit::Value* result : node->outputs()) {
      if (!std::ranges::all_of(result->uses(), is_inside) || (!node->hasUses() && result->offset() == 0)) {
        call.recipe.outputs.push_back(call.recipe.operations.size() + result->offset());
        call.outputs.push_back(result);
      }
    }
    call.recipe.operations.push_back(translated(node, translate).value_or(Recipe::Operation()));
  }
  return call;
}

}  // namespace cleave
