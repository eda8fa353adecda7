#include "transform/fuse/fuse.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "analysis/values.h"
#include "core/interrupt.h"
#include "transform/fuse/groups.h"

namespace cleave {
namespace {

using Kind = Recipe::Operand::Kind;
using Members = IdVector<TaskId, std::optional<Member>>;

/// A group as one operator sees it.
struct Call {
  Recipe recipe;
  std::map<Kind, std::vector<jit::Value*>> inputs;
  std::vector<jit::Value*> outputs;  ///< What is used outside, and what is not used at all.
};

Call call_of(const std::vector<jit::Node*>& nodes) {
  Call call;
  const auto operand = [&](jit::Value* value) -> Recipe::Operand {
    if (const auto maker = std::ranges::find(nodes, value->node()); maker != nodes.end()) {
      return {Kind::kStep, static_cast<std::size_t>(maker - nodes.begin())};
    }
    const bool is_int = value->type()->kind() == c10::TypeKind::IntType;
    const Kind kind = is_tensor(value->type()) ? Kind::kTensor : is_int ? Kind::kInt : Kind::kFloat;
    std::vector<jit::Value*>& known = call.inputs[kind];
    const std::size_t index = std::ranges::find(known, value) - known.begin();
    known.resize(std::max(known.size(), index + 1), value);
    return {kind, index};
  };
  for (jit::Node* node : nodes) {
    const auto is_inside = [&](const jit::Use& use) { return std::ranges::count(nodes, use.user) > 0; };
    if (!node->hasUses() || !std::ranges::all_of(node->output()->uses(), is_inside)) {
      call.recipe.outputs.push_back(call.recipe.steps.size());
      call.outputs.push_back(node->output());
    }
    call.recipe.steps.push_back(step_of(node, operand).value_or(Recipe::Step()));
  }
  return call;
}

void replace(const std::vector<jit::Node*>& nodes, Call call) {
  jit::Graph& graph = *nodes.front()->owningGraph();
  const jit::WithInsertPoint point(nodes.back()->next());
  const jit::WithCurrentScope scope(graph, nodes.back()->scope());
  const auto list = [&](Kind kind, const c10::TypePtr& type) {
    return graph.insertNode(graph.createList(type, call.inputs[kind]))->output();
  };
  const bool many = call.outputs.size() > 1;
  jit::Value* result = graph.insert(c10::Symbol::fromQualString(many ? "cleave::fused_many" : "cleave::fused"),
                                    {call.recipe.text(), list(Kind::kTensor, c10::TensorType::get()),
                                     list(Kind::kInt, c10::IntType::get()), list(Kind::kFloat, c10::FloatType::get())});
  result->node()->setSourceRange(nodes.back()->sourceRange());
  jit::Node* maker = many ? graph.insertNode(graph.createListUnpack(result, call.outputs.size())) : result->node();
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    call.outputs[i]->replaceAllUsesWith(maker->output(i));
  }
  std::ranges::for_each(std::views::reverse(nodes), &jit::Node::destroy);
}

/// Each read of an inner value, and each write of one that is no output.
Bytes bytes_saved(const Recipe& recipe, const std::vector<TaskId>& tasks, const Members& members) {
  const auto bytes = [&](std::size_t step) { return members[tasks[step]].value_or(Member()).bytes; };
  Bytes saved = 0;
  for (std::size_t step = 0; step < recipe.steps.size(); ++step) {
    saved += std::ranges::count(recipe.outputs, step) == 0 ? bytes(step) : 0;
    std::set<std::size_t> read;
    for (const Recipe::Operand& operand : recipe.steps[step].operands) {
      saved += operand.kind == Kind::kStep && read.insert(operand.index).second ? bytes(operand.index) : 0;
    }
  }
  return saved;
}

class Fuser {
 public:
  Fuser(const Analysis& analysis, const SizedGraph& sized, bool lone_ops)
      : analysis_(analysis), members_(find_members(analysis, sized)), lone_ops_(lone_ops) {}

  std::vector<FusedGroup> run() && {
    fuse_block(analysis_.graph.top_level);
    return std::move(groups_);
  }

 private:
  [[nodiscard]] bool is_worth_a_kernel(const std::vector<TaskId>& tasks) const {
    const std::optional<Member>& first = members_[tasks.front()];
    return tasks.size() > 1 || (lone_ops_ && first && !first->is_norm);
  }

  void fuse_block(const std::vector<TaskId>& block) {
    check_interrupt();
    const Grouping grouping = group_block(analysis_.graph, block, members_);
    for (const TaskId task : std::views::join(grouping)) {
      if (jit::Node* node = analysis_.nodes[task]) {
        move_to_end(node);
      }
    }
    for (const std::vector<TaskId>& tasks : grouping) {
      std::ranges::for_each(analysis_.graph.tasks[tasks.front()].blocks, [&](const auto& inner) { fuse_block(inner); });
      if (is_worth_a_kernel(tasks)) {
        const std::vector<jit::Node*> nodes = c10::fmap(tasks, [&](TaskId task) { return analysis_.nodes[task]; });
        Call call = call_of(nodes);
        groups_.push_back({c10::fmap(tasks, [&](TaskId task) { return analysis_.graph.tasks[task].name; }),
                           bytes_saved(call.recipe, tasks, members_)});
        replace(nodes, std::move(call));
      }
    }
  }

  const Analysis& analysis_;
  Members members_;
  bool lone_ops_;
  std::vector<FusedGroup> groups_;
};

}  // namespace

std::vector<FusedGroup> fuse_graphs(const Analysis& analysis, const SizedGraph& sized, bool lone_ops) {
  return Fuser(analysis, sized, lone_ops).run();
}

bool is_fused(std::string_view op) {
  return op.starts_with("cleave::fused");
}

}  // namespace cleave
