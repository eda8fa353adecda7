#include "analysis/settings.h"

#include <algorithm>
#include <optional>

namespace cleave {
namespace {

void note(const jit::Value* value, const std::optional<c10::IValue>& known, Settings& settings) {
  if (known && (known->isNone() || known->isScalar() || known->isString())) {
    settings.values[value] = *known;
  }
}

std::optional<c10::IValue> find(const jit::Value* value, const Settings& settings) {
  const auto found = settings.values.find(value);
  return found == settings.values.end() ? std::nullopt : std::optional(found->second);
}

void evaluate_operator(jit::Node* node, Settings& settings) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const auto is_known = [&](const jit::Value* input) { return settings.values.contains(input); };
  if (!node->kind().is_aten() || schema == nullptr || schema->is_vararg() || node->inputs().empty() ||
      node->outputs().size() != 1 || !node->output()->type()->isSubtypeOf(*c10::BoolType::get()) ||
      node->hasSideEffects() || !std::ranges::all_of(node->inputs(), is_known)) {
    return;
  }
  jit::Stack stack = c10::fmap(node->inputs(), [&](const jit::Value* input) { return settings.values.at(input); });
  try {
    node->getOperation()(stack);
    note(node->output(), stack.back(), settings);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is unknown, and raises if it ever runs.
  }
}

void evaluate_block(const Program& program, jit::Block* block, bool dormant, Settings& settings);

void evaluate_branches(const Program& program, jit::Node* node, bool dormant, Settings& settings) {
  const std::optional<c10::IValue> condition = find(node->input(), settings);
  const bool decided = condition && condition->isBool();
  evaluate_block(program, node->blocks()[0], dormant || (decided && !condition->toBool()), settings);
  evaluate_block(program, node->blocks()[1], dormant || (decided && condition->toBool()), settings);
  for (std::size_t i = 0; i < node->outputs().size(); ++i) {
    const std::optional<c10::IValue> yes = find(node->blocks()[0]->outputs()[i], settings);
    const std::optional<c10::IValue> no = find(node->blocks()[1]->outputs()[i], settings);
    if (decided) {
      note(node->output(i), condition->toBool() ? yes : no, settings);
    } else if (yes && no && *yes == *no) {
      note(node->output(i), yes, settings);
    }
  }
}

void evaluate_block(const Program& program, jit::Block* block, bool dormant, Settings& settings) {
  if (dormant) {
    settings.dormant.insert(block);
  }
  for (jit::Node* node : block->nodes()) {
    if (node->kind() == c10::prim::Constant) {
      note(node->output(), jit::toIValue(node->output()), settings);
    } else if (node->kind() == c10::prim::GetAttr && program.attributes.contains(node->output())) {
      note(node->output(), program.attributes.at(node->output()).value, settings);
    } else if (node->kind() == c10::prim::If) {
      evaluate_branches(program, node, dormant, settings);
    } else if (node->kind() == c10::prim::Loop) {
      evaluate_block(program, node->blocks()[0], dormant, settings);
    } else {
      evaluate_operator(node, settings);
    }
  }
}

}  // namespace

Settings evaluate_settings(const Program& program) {
  Settings settings;
  evaluate_block(program, program.graph->block(), false, settings);
  return settings;
}

bool draws_randomly(const jit::Node* node, const Settings& settings) {
  if (!node->isNondeterministic() || settings.dormant.contains(node->owningBlock())) {
    return false;
  }
  const bool is_dropout = std::string_view(node->kind().toUnqualString()).find("dropout") != std::string_view::npos;
  const std::vector<c10::Argument>& arguments = node->schema().arguments();
  for (std::size_t i = 0; i < std::min(arguments.size(), node->inputs().size()); ++i) {
    const std::string& name = arguments[i].name();
    const std::optional<c10::IValue> known = find(node->input(i), settings);
    const bool is_switch =
        name == "train" || name == "training" || name.starts_with("dropout") || (is_dropout && name == "p");
    if (is_switch && known && known->isScalar() && known->toScalar().toDouble() == 0) {
      return false;
    }
  }
  return true;
}

bool updates_statistics(const jit::Node* node, const Settings& settings) {
  for (const char* name : {"training", "use_input_stats"}) {
    if (node->kind().is_aten() && node->maybeSchema() != nullptr && node->hasNamedInput(name)) {
      const c10::IValue known = find(node->namedInput(name), settings).value_or(true);
      return !known.isBool() || known.toBool();
    }
  }
  return true;
}

}  // namespace cleave
