#include "ir/lists.h"

#include <algorithm>

#include "ir/node_kinds.h"
#include "ir/values.h"

namespace cleave {
namespace {

/// Whether a use only reads its list. For a list of tensors, the user must also compute on them.
bool only_reads(const jit::Use& use, bool has_tensors) {
  return only_looks_at(use) && (!has_tensors || computes_on_tensors(use.user));
}

bool is_only_read(const jit::Node* list) {
  const c10::TypePtr& element = list->output()->type()->containedType(0);
  const bool has_tensors = holds_tensors(element);
  return (has_tensors || !holds_mutables(element)) && list->output()->hasUses() &&
         std::ranges::all_of(list->output()->uses(), [&](const jit::Use& use) { return only_reads(use, has_tensors); });
}

bool is_append(const jit::Use& use, const jit::Node* list) {
  return use.user->kind() == aten::append && use.offset == 0 && use.user->owningBlock() == list->owningBlock() &&
         !use.user->output()->hasUses();
}

bool only_grows(const jit::Node* list) {
  const jit::use_list& uses = list->output()->uses();
  return is_tensor(list->output()->type()->containedType(0)) &&
         std::ranges::any_of(uses, [&](const jit::Use& use) { return is_append(use, list); }) &&
         std::ranges::all_of(uses, [&](const jit::Use& use) {
           const jit::NodeKind kind = use.user->kind();
           return is_append(use, list) || only_reads(use, /*has_tensors=*/true) || kind == aten::len ||
                  (kind == aten::__getitem__ && use.offset == 0);
         });
}

void unroll(jit::Node* list) {
  jit::Graph& graph = *list->owningGraph();
  jit::use_list uses = list->output()->uses();
  std::ranges::sort(uses,
                    [](const jit::Use& a, const jit::Use& b) { return a.user != b.user && a.user->isBefore(b.user); });
  std::vector<jit::Value*> elements = list->inputs().vec();
  const auto contents = [&] { return graph.createList(c10::TensorType::get(), elements); };
  jit::Node* grown = list;      // The place where the list last changed.
  jit::Node* shared = nullptr;  // A list of the contents since then, shared by the uses that index it.
  std::vector<jit::Node*> appends;
  for (const jit::Use& use : uses) {
    if (is_append(use, list)) {
      elements.push_back(use.user->input(1));
      grown = appends.emplace_back(use.user);
      shared = nullptr;
    } else if (only_reads(use, /*has_tensors=*/true)) {
      use.user->replaceInput(use.offset, contents()->insertBefore(use.user)->output());
    } else {
      if (shared == nullptr) {
        shared = contents()->insertAfter(grown);
        shared->setScope(list->scope());
      }
      use.user->replaceInput(use.offset, shared->output());
    }
  }
  std::ranges::for_each(appends, &jit::Node::destroy);
  list->destroy();
}

void localise_argument_list(jit::Node* list) {
  jit::Graph& graph = *list->owningGraph();
  for (const jit::Use& use : jit::use_list(list->output()->uses())) {
    jit::Node* own = graph.createClone(list, [](jit::Value* value) { return value; })->insertBefore(use.user);
    own->setScope(use.user->scope());
    use.user->replaceInput(use.offset, own->output());
  }
  list->destroy();
}

}  // namespace

bool only_looks_at(const jit::Use& use) {
  const c10::FunctionSchema* schema = use.user->maybeSchema();
  // A cast returns its input, and its schema does not say so.
  const bool may_cast = use.user->kind().is_prim() && std::ranges::any_of(use.user->outputs(), [](const auto* each) {
                          return holds_mutables(each->type());
                        });
  return schema != nullptr && use.offset < schema->arguments().size() && !use.user->hasSideEffects() && !may_cast &&
         schema->arguments()[use.offset].alias_info() == nullptr;
}

void unroll_appends(jit::Graph& graph) {
  std::vector<jit::Node*> lists = all_nodes(graph);
  std::erase_if(lists, [](const jit::Node* node) { return node->kind() != prim::ListConstruct || !only_grows(node); });
  std::ranges::for_each(lists, unroll);
}

void localise_argument_lists(jit::Graph& graph) {
  for (jit::Node* node : all_nodes(graph)) {
    if (is_argument_list(node)) {
      localise_argument_list(node);
    }
  }
}

bool is_argument_list(const jit::Node* node) {
  return node->kind() == prim::ListConstruct && is_only_read(node);
}

void move_to_end(jit::Node* node) {
  jit::Node* end = node->owningBlock()->return_node();
  for (jit::Value* input : node->inputs()) {
    if (is_argument_list(input->node())) {
      input->node()->moveBefore(end);
    }
  }
  node->moveBefore(end);
}

}  // namespace cleave
