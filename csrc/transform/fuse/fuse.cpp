#include "transform/fuse/fuse.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "ir/names.h"
#include "ir/values.h"
#include "kernels/lowering.h"
#include "support/interrupt.h"
#include "transform/fuse/groups.h"

namespace cleave {
namespace {

using Kind = Recipe::Operand::Kind;

/// A group as one operator sees it.
struct GroupCall {
  Recipe recipe;
  std::map<Kind, std::vector<jit::Value*>> inputs;
  std::vector<jit::Value*> outputs;  ///< What is used outside, and what is not used at all.
};

GroupCall call_of(const std::vector<jit::Node*>& nodes) {
  GroupCall call;
  const auto operand = [&](jit::Value* value) -> Recipe::Operand {
    if (const auto maker = std::ranges::find(nodes, value->node()); maker != nodes.end()) {
      return {Kind::kResult, static_cast<std::size_t>(maker - nodes.begin())};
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
      call.recipe.outputs.push_back(call.recipe.operations.size());
      call.outputs.push_back(node->output());
    }
    call.recipe.operations.push_back(operation_of(node, operand).value_or(Recipe::Operation()));
  }
  return call;
}

/// Returns the node that makes the outputs: the operator, or the one that unpacks its list.
jit::Node* replace(const std::vector<jit::Node*>& nodes, GroupCall call) {
  jit::Graph& graph = *nodes.front()->owningGraph();
  jit::Value* const recipe = [&] {  // A program has its constants at the top.
    const jit::WithInsertPoint top(graph.nodes().front());
    return graph.insertConstant(call.recipe.text());
  }();
  const jit::WithInsertPoint point(nodes.back()->next());
  const jit::WithCurrentScope scope(graph, nodes.back()->scope());
  const auto list = [&](Kind kind, const c10::TypePtr& type) {
    return graph.insertNode(graph.createList(type, call.inputs[kind]))->output();
  };
  const bool many = call.outputs.size() > 1;
  jit::Value* result = graph.insert(c10::Symbol::fromQualString(many ? "cleave::fused_many" : "cleave::fused"),
                                    {recipe, list(Kind::kTensor, c10::TensorType::get()),
                                     list(Kind::kInt, c10::IntType::get()), list(Kind::kFloat, c10::FloatType::get())});
  result->node()->setSourceRange(nodes.back()->sourceRange());
  jit::Node* maker = many ? graph.insertNode(graph.createListUnpack(result, call.outputs.size())) : result->node();
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    call.outputs[i]->replaceAllUsesWith(maker->output(i));
  }
  for (jit::Node* node : std::views::reverse(nodes)) {
    std::vector<jit::Node*> lists = c10::fmap(node->inputs(), [](jit::Value* input) { return input->node(); });
    std::erase_if(lists, std::not_fn(is_argument_list));
    node->destroy();
    std::ranges::for_each(lists, &jit::Node::destroy);
  }
  return maker;
}

/// Each read of an inner value, and each write of one that is no output.
Bytes bytes_saved(const Recipe& recipe, const std::vector<TaskId>& tasks, const Members& members) {
  const auto bytes = [&](std::size_t operation) { return members[tasks[operation]].value_or(Member()).bytes; };
  Bytes saved = 0;
  for (std::size_t operation = 0; operation < recipe.operations.size(); ++operation) {
    saved += std::ranges::count(recipe.outputs, operation) == 0 ? bytes(operation) : 0;
    std::set<std::size_t> read;
    for (const Recipe::Operand& operand : recipe.operations[operation].operands) {
      saved += operand.kind == Kind::kResult && read.insert(operand.index).second ? bytes(operand.index) : 0;
    }
  }
  return saved;
}

/// A write in place makes a new tensor only if its target is an input, which the group must not change.
Bytes inner_bytes(const Recipe& recipe, const std::vector<TaskId>& tasks, const Members& members) {
  const auto bytes = [&](std::size_t operation) { return members[tasks[operation]].value_or(Member()).bytes; };
  std::vector<std::size_t> last_use(recipe.operations.size());
  for (std::size_t operation = 0; operation < recipe.operations.size(); ++operation) {
    for (const Recipe::Operand& operand : recipe.operations[operation].operands) {
      last_use[operand.kind == Kind::kResult ? operand.index : operation] = operation;
    }
  }
  for (const std::size_t output : recipe.outputs) {
    last_use[output] = SIZE_MAX;
  }
  Bytes live = 0;
  Bytes most = 0;
  for (std::size_t operation = 0; operation < recipe.operations.size(); ++operation) {
    const bool reuses =
        is_in_place(recipe.operations[operation].op) && recipe.operations[operation].operands[0].kind == Kind::kResult;
    most = std::max(most, live + (reuses ? 0 : bytes(operation)));
    live += bytes(operation);
    for (std::size_t earlier = 0; earlier < operation; ++earlier) {
      live -= last_use[earlier] == operation ? bytes(earlier) : 0;
    }
  }
  return std::max<Bytes>(most - live, 0);
}

class Fuser {
 public:
  Fuser(Analysis& analysis, const Members& members, bool lone_ops)
      : analysis_(analysis), members_(members), lone_ops_(lone_ops) {
    for (const auto& [node, task] : analysis.task_of) {
      names_[node] = analysis.graph.tasks[task].name;
    }
  }

  std::vector<AppliedGroup> run() && {
    fuse_block(analysis_.graph.top_level);
    for (MethodAnalysis& method : analysis_.methods) {
      method.program.names = names_;
    }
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
      for (const auto& inner : analysis_.graph.tasks[tasks.front()].blocks) {
        fuse_block(inner);
      }
      if (is_worth_a_kernel(tasks)) {
        fuse_group(tasks);
      }
    }
  }

  void fuse_group(const std::vector<TaskId>& tasks) {
    const std::vector<jit::Node*> nodes = c10::fmap(tasks, [&](TaskId task) { return analysis_.nodes[task]; });
    GroupCall call = call_of(nodes);
    if (!lower(call.recipe)) {  // An edited plan may put two norms in a group.
      return;
    }
    FusedGroup group{{},
                     c10::fmap(nodes, [&](const jit::Node* node) { return names_.extract(node).mapped(); }),
                     bytes_saved(call.recipe, tasks, members_)};
    group.name = group.nodes.back().substr(0, group.nodes.back().rfind("aten::")) + "cleave::fused";
    const int count = ++counts_[group.name];
    group.name += count > 1 ? fmt::format("#{}", count) : "";
    groups_.push_back({group, tasks, inner_bytes(call.recipe, tasks, members_)});
    const jit::Node* maker = replace(nodes, std::move(call));
    if (maker->kind() == c10::prim::ListUnpack) {
      names_[maker] = group.name + "/prim::ListUnpack";
      maker = maker->input()->node();
    }
    names_[maker] = group.name;
  }

  Analysis& analysis_;
  const Members& members_;
  bool lone_ops_;
  NodeNames names_;
  std::map<std::string, int> counts_;
  std::vector<AppliedGroup> groups_;
};

}  // namespace

std::vector<AppliedGroup> fuse_graphs(Analysis& analysis, const Members& members, bool lone_ops) {
  return Fuser(analysis, members, lone_ops).run();
}

}  // namespace cleave
