#include "transform/fuse/evaluation.h"

#include <map>
#include <ranges>

namespace cleave {
namespace {

/// TorchScript's executor takes the result of `conv2d` to have four dimensions, and so drops a batch norm's check of
/// that.
void drop_rank_checks(jit::Graph& graph) {
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() == aten::dim && node->input()->node()->kind() == aten::conv2d) {
      const jit::WithInsertPoint before(node);
      node->output()->replaceAllUsesWith(graph.insertConstant(4));
    }
  }
}

/// A scripted pooling asks whether its list of strides is None. Unanswered, that hides the strides from the pooling,
/// and from each convolution that shares the list. Returns whether there was such a question.
bool answer_checks_for_none(jit::Graph& graph) {
  bool found = false;
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() == aten::__is__ && node->input(0)->node()->kind() == prim::ListConstruct &&
        node->input(1)->mustBeNone()) {
      const jit::WithInsertPoint before(node);
      node->output()->replaceAllUsesWith(graph.insertConstant(false));
      found = true;
    }
  }
  return found;
}

/// A scripted or frozen recurrent layer takes its weights as one list, but a group takes each tensor by itself. Returns
/// whether there was such a layer.
bool unpack_lists_of_weights(Program& program) {
  jit::Graph& graph = *program.graph;
  bool found = false;
  for (jit::Node* node : all_nodes(graph)) {
    constexpr std::size_t kWeights = 2;
    if (node->kind() != aten::lstm && node->kind() != aten::gru) {
      continue;
    }
    jit::Value* const list = node->input(kWeights);
    const auto attribute = program.attributes.find(list);
    const bool is_attribute = attribute != program.attributes.end();
    const c10::IValue weights = is_attribute ? attribute->second.value : jit::toIValue(list).value_or(c10::IValue());
    if (!weights.isTensorList()) {
      continue;
    }
    const jit::WithInsertPoint before(node);
    const std::vector<jit::Value*> items =
        is_attribute
            ? graph.insertNode(graph.createListUnpack(list, weights.toListRef().size()))->outputs().vec()
            : c10::fmap(weights.toListRef(), [&](const c10::IValue& each) { return graph.insertConstant(each); });
    node->replaceInput(kWeights, graph.insertNode(graph.createList(c10::TensorType::get(), items))->output());
    found = true;
  }
  return found;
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
  if (!flags.empty()) {
    drop_rank_checks(graph);
  }
  const bool has_recurrent_layers = unpack_lists_of_weights(program);
  if (answer_checks_for_none(graph) || has_recurrent_layers || !flags.empty()) {
    program = simplify_inlined(program.graph, self, program.method);
  }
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
