#include "transform/fuse/fuse.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "ir/names.h"
#include "ir/node_kinds.h"
#include "ir/values.h"
#include "kernels/group.h"
#include "kernels/lowering.h"
#include "kernels/registration.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

using Kind = Recipe::Operand::Kind;

/// Replaces `nodes` with a fused operator. Returns that operator, or the ListUnpack after it if it has several outputs.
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
  const bool has_optionals = !std::ranges::all_of(call.inputs[Kind::kTensor], is_tensor, &jit::Value::type);
  const c10::TypePtr tensor_type = has_optionals ? c10::TypePtr(c10::OptionalType::ofTensor()) : c10::TensorType::get();
  const bool many = call.outputs.size() > 1;
  jit::Value* result = graph.insert(c10::Symbol::fromQualString(many ? "cleave::fused_many" : "cleave::fused"),
                                    {recipe, list(Kind::kTensor, tensor_type), list(Kind::kInt, c10::IntType::get()),
                                     list(Kind::kFloat, c10::FloatType::get())});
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

/// The memory traffic that fusion saves: each read of a result inside the group, and each write of a non-output.
Bytes bytes_saved(const Recipe& recipe, const std::vector<Bytes>& bytes) {
  Bytes saved = 0;
  for (std::size_t operation = 0; operation < recipe.operations.size(); ++operation) {
    saved += std::ranges::count(recipe.outputs, operation) == 0 ? bytes[operation] : 0;
    std::set<std::size_t> read;
    recipe.operations[operation].for_each_operand([&](const Recipe::Operand& operand) {
      if (operand.kind == Kind::kResult && read.insert(operand.index).second) {
        saved += bytes[operand.index];
      }
    });
  }
  return saved;
}

/// The most that the unfused operations hold beyond their outputs. An in-place one allocates only to spare an input.
Bytes inner_bytes(const Recipe& recipe, const std::vector<Bytes>& bytes) {
  std::vector<std::size_t> last_use(recipe.operations.size());
  for (std::size_t operation = 0; operation < recipe.operations.size(); ++operation) {
    recipe.operations[operation].for_each_operand([&](const Recipe::Operand& operand) {
      if (operand.kind == Kind::kResult) {
        last_use[operand.index] = operation;
      }
    });
  }
  for (const std::size_t output : recipe.outputs) {
    last_use[std::min(output, last_use.size() - 1)] = SIZE_MAX;
  }
  Bytes live = 0;
  Bytes most = 0;
  for (std::size_t operation = 0; operation < recipe.operations.size(); ++operation) {
    const bool reuses =
        is_in_place(recipe.operations[operation].op) && recipe.operations[operation].operands[0].kind == Kind::kResult;
    most = std::max(most, live + (reuses ? 0 : bytes[operation]));
    live += bytes[operation];
    for (std::size_t earlier = 0; earlier < operation; ++earlier) {
      live -= last_use[earlier] == operation ? bytes[earlier] : 0;
    }
  }
  return std::max<Bytes>(most - live, 0);
}

class Fuser {
 public:
  Fuser(Analysis& analysis, const std::vector<ChosenGroup>& groups, const Model* sized)
      : analysis_(analysis), groups_(groups), sized_(sized), group_of_(analysis.graph.tasks.size(), -1) {
    for (std::size_t number = 0; number < groups.size(); ++number) {
      for (const TaskId task : groups[number].tasks) {
        group_of_[task] = static_cast<int>(number);
      }
    }
    for (const auto& [node, task] : analysis.task_of) {
      names_[node] = analysis.graph.tasks[task].name;
      result_.origins[node] = {task};
    }
  }

  AppliedGroups run() && {
    fuse_block(analysis_.graph.top_level);
    for (MethodAnalysis& method : analysis_.methods) {
      method.program.names = names_;
    }
    return std::move(result_);
  }

 private:
  void fuse_block(const std::vector<TaskId>& block) {
    check_interrupt();
    const Groups order = gather_groups(analysis_.graph, block, group_of_);
    for (const TaskId task : std::views::join(order)) {
      if (jit::Node* node = analysis_.nodes[task]) {
        move_to_end(node);
      }
    }
    for (const std::vector<TaskId>& tasks : order) {
      for (const std::vector<TaskId>& inner : analysis_.graph.tasks[tasks.front()].blocks) {
        fuse_block(inner);
      }
      if (group_of_[tasks.front()] >= 0) {
        fuse_group(tasks);
      }
    }
  }

  /// The size of each task's result.
  [[nodiscard]] std::vector<Bytes> result_bytes(const std::vector<TaskId>& tasks) const {
    std::vector<Bytes> bytes(tasks.size());
    for (std::size_t i = 0; i < tasks.size() && sized_ != nullptr; ++i) {
      for (const auto& [inputs, outputs] : sized_->signatures[tasks[i]]) {
        bytes[i] = std::max(bytes[i], outputs.at(0).bytes);
      }
    }
    return bytes;
  }

  void fuse_group(const std::vector<TaskId>& tasks) {
    const std::vector<jit::Node*> nodes = c10::fmap(tasks, [&](TaskId task) { return analysis_.nodes[task]; });
    GroupCall call = call_of(nodes);
    const bool is_kept = groups_[group_of_[tasks.front()]].is_kept;
    call.recipe.ending = is_kept ? Recipe::Ending::kKeep : Recipe::Ending::kReturn;
    if (!has_kernel(call.recipe)) {  // A layer may have come out in pieces, and an edited plan may have anything.
      return;
    }
    const std::vector<Bytes> bytes = result_bytes(tasks);
    FusedGroup group{{},
                     c10::fmap(nodes, [&](const jit::Node* node) { return names_.extract(node).mapped(); }),
                     bytes_saved(call.recipe, bytes)};
    group.name = group.nodes.back().substr(0, group.nodes.back().rfind("aten::")) +
                 std::string(is_kept ? kKeptName : kFusedName);
    const int count = ++counts_[group.name];
    group.name += count > 1 ? fmt::format("#{}", count) : "";
    result_.groups.push_back({group, tasks, inner_bytes(call.recipe, bytes), call.recipe});
    for (const jit::Node* node : nodes) {
      result_.origins.erase(node);
    }
    const jit::Node* maker = replace(nodes, std::move(call));
    if (maker->kind() == prim::ListUnpack) {
      names_[maker] = group.name + "/prim::ListUnpack";
      result_.origins[maker] = {};
      maker = maker->input()->node();
    }
    names_[maker] = group.name;
    result_.origins[maker] = tasks;
  }

  Analysis& analysis_;
  const std::vector<ChosenGroup>& groups_;
  const Model* sized_;
  IdVector<TaskId, int> group_of_;
  NodeNames names_;
  std::map<std::string, int> counts_;
  AppliedGroups result_;
};

}  // namespace

AppliedGroups apply_groups(Analysis& analysis, const std::vector<ChosenGroup>& groups, const Model* sized) {
  register_fused_operators();
  return Fuser(analysis, groups, sized).run();
}

std::vector<std::pair<jit::Node*, Recipe>> groups_in(jit::Graph& graph) {
  std::vector<std::pair<jit::Node*, Recipe>> groups;
  for (jit::Node* node : all_nodes(graph)) {
    if (is_fused(node->kind().toQualString())) {
      groups.emplace_back(node, Recipe::parse(jit::constant_as<std::string>(node->input(0)).value_or("")));
    }
  }
  return groups;
}

void set_ending(jit::Node* group, Recipe recipe, Recipe::Ending ending) {
  recipe.ending = ending;
  jit::Graph& graph = *group->owningGraph();
  const jit::WithInsertPoint top(graph.nodes().front());
  group->replaceInput(0, graph.insertConstant(recipe.text()));
}

}  // namespace cleave
