#include "transform/fuse/evaluation.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "ir/lists.h"
#include "transform/fuse/members.h"

namespace cleave {
namespace {

/// The `if y.dim() != 4: raise ...` right after the node that makes y, and that `dim`. Nulls if there is none.
std::pair<jit::Node*, jit::Node*> rank_check_after(jit::Node* node) {
  jit::Node* const dim = node->next();
  if (dim->kind() != aten::dim || dim->input() != node->output() || dim->next()->kind() != aten::ne) {
    return {};
  }
  jit::Node* const check = dim->next()->next();
  const auto is_in_the_message = [&](const jit::Use& use) {
    return enclosing(use.user) == check && is_on_the_way_to_an_error(use.user);
  };
  const bool matches = check->kind() == prim::If && check->outputs().empty() &&
                       check->input() == dim->next()->output() &&
                       check->blocks()[1]->nodes().begin() == check->blocks()[1]->nodes().end() &&
                       std::ranges::any_of(dim->output()->uses(), is_in_the_message);
  return matches ? std::pair(check, dim) : std::pair<jit::Node*, jit::Node*>();
}

/// A convolution's result has the rank of its input, so a batch norm's check of that rank can come first. The branch
/// that raises gets a convolution of its own, whose error would have come before the check's.
void check_rank_first(jit::Node* convolution) {
  const auto [check, dim] = rank_check_after(convolution);
  if (check == nullptr) {
    return;
  }
  jit::Graph& graph = *convolution->owningGraph();
  const jit::WithInsertPoint in_branch(check->blocks()[0]->nodes().front());
  jit::Node* const copy = graph.insertNode(graph.createClone(convolution, [](jit::Value* input) { return input; }));
  jit::Value* const own_dim = graph.insert(aten::dim, {copy->output()});
  for (const jit::Use& use : jit::use_list(dim->output()->uses())) {
    if (enclosing(use.user) == check) {
      use.user->replaceInput(use.offset, own_dim);
    }
  }
  dim->replaceInput(0, convolution->input(0));
  convolution->moveAfter(check);
}

}  // namespace

std::vector<std::string> assume_evaluation(Program& program, const c10::IValue& self) {
  jit::Graph& graph = *program.graph;
  std::vector<std::string> flags;
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() == prim::GetAttr && node->s(c10::attr::name) == "training" &&
        program.attributes.contains(node->output()) && node->output()->type()->kind() == c10::TypeKind::BoolType) {
      flags.push_back(program.attributes.at(node->output()).path);
      const jit::WithInsertPoint before(node);
      node->output()->replaceAllUsesWith(graph.insertConstant(false));
    }
  }
  if (flags.empty()) {
    return flags;
  }
  program = simplify_inlined(program.graph, self, program.method);
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() == aten::conv2d) {
      check_rank_first(node);
    }
  }
  localise_argument_lists(graph);
  return flags;
}

std::shared_ptr<jit::Graph> choose_by_mode(const std::vector<std::string>& flags, jit::Graph& for_training,
                                           jit::Graph& for_evaluation) {
  auto graph = std::make_shared<jit::Graph>();
  for (jit::Value* input : for_training.inputs()) {
    graph->addInput()->copyMetadata(input);
  }
  std::map<std::pair<const jit::Value*, std::string>, jit::Value*> attributes;
  const auto read = [&](const std::string& path) {
    jit::Value* value = graph->inputs()[0];
    for (const auto part : std::views::split(path, '.')) {
      const std::string name(part.begin(), part.end());
      jit::Value*& known = attributes[{value, name}];
      value = known = known == nullptr ? graph->insertGetAttr(value, name) : known;
    }
    return value;
  };
  jit::Value* const list = graph->insertNode(graph->createList(c10::BoolType::get(), c10::fmap(flags, read)))->output();
  jit::Node* const choice = graph->insertNode(graph->create(prim::If, {graph->insert(aten::any, {list})}, 0));
  for (jit::Graph* version : {&for_training, &for_evaluation}) {
    jit::Block* const block = choice->addBlock();
    const jit::WithInsertPoint inside(block);
    block->registerOutput(jit::insertGraph(*graph, *version, graph->inputs()).at(0));
  }
  graph->registerOutput(choice->addOutput()->setType(for_training.outputs()[0]->type()));
  return graph;
}

}  // namespace cleave
