#include "ir/constant_propagation.h"

#include <algorithm>
#include <optional>

namespace cleave {
namespace {

void note(const jit::Value* value, const std::optional<c10::IValue>& known, KnownConstants& constants) {
  if (known && (known->isNone() || known->isScalar() || known->isString())) {
    constants.values[value] = *known;
  }
}

std::optional<c10::IValue> find(const jit::Value* value, const KnownConstants& constants) {
  const auto found = constants.values.find(value);
  return found == constants.values.end() ? std::nullopt : std::optional(found->second);
}

void evaluate_operator(jit::Node* node, KnownConstants& constants) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const auto is_known = [&](const jit::Value* input) { return constants.values.contains(input); };
  if (!node->kind().is_aten() || schema == nullptr || schema->is_vararg() || node->inputs().empty() ||
      node->outputs().size() != 1 || !node->output()->type()->isSubtypeOf(*c10::BoolType::get()) ||
      node->hasSideEffects() || !std::ranges::all_of(node->inputs(), is_known)) {
    return;
  }
  jit::Stack stack = c10::fmap(node->inputs(), [&](const jit::Value* input) { return constants.values.at(input); });
  try {
    node->getOperation()(stack);
    note(node->output(), stack.back(), constants);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is unknown, and raises if it ever runs.
  }
}

void evaluate_block(const Program& program, jit::Block* block, bool dormant, KnownConstants& constants);

void evaluate_branches(const Program& program, jit::Node* node, bool dormant, KnownConstants& constants) {
  const std::optional<c10::IValue> condition = find(node->input(), constants);
  const bool decided = condition && condition->isBool();
  evaluate_block(program, node->blocks()[0], dormant || (decided && !condition->toBool()), constants);
  evaluate_block(program, node->blocks()[1], dormant || (decided && condition->toBool()), constants);
  for (std::size_t i = 0; i < node->outputs().size(); ++i) {
    const std::optional<c10::IValue> yes = find(node->blocks()[0]->outputs()[i], constants);
    const std::optional<c10::IValue> no = find(node->blocks()[1]->outputs()[i], constants);
    if (decided) {
      note(node->output(i), condition->toBool() ? yes : no, constants);
    } else if (yes && no && *yes == *no) {
      note(node->output(i), yes, constants);
    }
  }
}

void evaluate_block(const Program& program, jit::Block* block, bool dormant, KnownConstants& constants) {
  if (dormant) {
    constants.dormant.insert(block);
  }
  for (jit::Node* node : block->nodes()) {
    if (node->kind() == prim::Constant) {
      note(node->output(), jit::toIValue(node->output()), constants);
    } else if (node->kind() == prim::GetAttr && program.attributes.contains(node->output())) {
      note(node->output(), program.attributes.at(node->output()).value, constants);
    } else if (node->kind() == prim::If) {
      evaluate_branches(program, node, dormant, constants);
    } else if (node->kind() == prim::Loop) {
      evaluate_block(program, node->blocks()[0], dormant, constants);
    } else {
      evaluate_operator(node, constants);
    }
  }
}

}  // namespace

KnownConstants propagate_constants(const Program& program) {
  KnownConstants constants;
  evaluate_block(program, program.graph->block(), false, constants);
  return constants;
}

bool draws_randomly(const jit::Node* node, const KnownConstants& constants) {
  if (!node->isNondeterministic() || constants.dormant.contains(node->owningBlock())) {
    return false;
  }
  const bool is_dropout = std::string_view(node->kind().toUnqualString()).find("dropout") != std::string_view::npos;
  const std::vector<c10::Argument>& arguments = node->schema().arguments();
  for (std::size_t i = 0; i < std::min(arguments.size(), node->inputs().size()); ++i) {
    const std::string& name = arguments[i].name();
    const std::optional<c10::IValue> known = find(node->input(i), constants);
    const bool is_switch =
        name == "train" || name == "training" || name.starts_with("dropout") || (is_dropout && name == "p");
    if (is_switch && known && known->isScalar() && known->toScalar().toDouble() == 0) {
      return false;
    }
  }
  return true;
}

bool updates_statistics(const jit::Node* node, const KnownConstants& constants) {
  for (const char* name : {"training", "use_input_stats"}) {
    if (node->kind().is_aten() && node->maybeSchema() != nullptr && node->hasNamedInput(name)) {
      const c10::IValue known = find(node->namedInput(name), constants).value_or(true);
      return !known.isBool() || known.toBool();
    }
  }
  return true;
}

}  // namespace cleave
