#include "export/module_calls.h"

#include <algorithm>
#include <ranges>

#include "ir/inline_calls.h"
#include "ir/values.h"
#include "support/fail.h"

namespace cleave::exported {
namespace {

constexpr std::size_t kDeepestCall = 200;

bool makes_tensors(const JsonView& node) {
  return std::ranges::any_of(node["outputs"].items(), [](const JsonView& each) { return !tensors_in(each).empty(); });
}

/// The path of a submodule or an attribute that was read from `self`.
std::string path_of(const jit::Value* value) {
  const jit::Node* read = value->node();
  return read->kind() == prim::GetAttr ? child_path(path_of(read->input()), read->s(c10::attr::name)) : "";
}

}  // namespace

std::vector<StackEntry> module_stack(const JsonView& node, const std::unordered_set<std::string>& modules) {
  const std::optional<JsonView> recorded = node["metadata"].find("nn_module_stack");
  const std::string text = recorded ? recorded->text() : "";
  std::vector<StackEntry> stack;
  for (const auto part : std::views::split(text, ';')) {  // Each is "key,path,class", and the key ends with the path.
    const std::string entry(part.begin(), part.end());
    const std::size_t end = entry.rfind(',');
    for (std::size_t comma = entry.find(','); comma < end; comma = entry.find(',', comma + 1)) {
      std::string path = entry.substr(comma + 1, end - comma - 1);
      if (!path.empty() && modules.contains(path)) {
        stack.push_back({entry.substr(0, comma), std::move(path)});
        break;
      }
    }
  }
  if (stack.size() > kDeepestCall) {
    fail("its modules nest more than {} deep", kDeepestCall);
  }
  return stack;
}

void ModuleCalls::enter(const JsonView& node) {
  // Export moves the arithmetic on sizes and the assertions about, so they stay in the call that is open.
  if (!node["metadata"].find("nn_module_stack") || !makes_tensors(node)) {
    return;
  }
  const std::vector<StackEntry> stack = module_stack(node, modules_);
  const auto differs = std::ranges::mismatch(open_, stack, {}, &Call::key, &StackEntry::key);
  leave_to(differs.in1 - open_.begin());
  for (const StackEntry& entry : std::ranges::subrange(differs.in2, stack.end())) {
    open_.push_back({entry.key, push_flat_call(graph_.current_scope(), entry.path), graph_.return_node()->prev()});
    graph_.set_current_scope(open_.back().scope);
  }
}

void ModuleCalls::join_module_of_weight(jit::Node* node) {
  for (const jit::Value* input : node->inputs()) {
    const std::string owner = input->node()->kind() == prim::GetAttr ? path_of(input->node()->input()) : "";
    if (owner != module_path(node) && is_under(owner, module_path(node))) {
      node->setScope(push_flat_call(node->scope(), owner));
      return;
    }
  }
}

void ModuleCalls::leave_to(std::size_t depth) {
  while (open_.size() > depth) {
    open_.back().last = graph_.return_node()->prev();
    graph_.set_current_scope(open_.back().scope->parent());
    ended_.push_back(std::move(open_.back()));
    open_.pop_back();
  }
}

void ModuleCalls::leave_all() {
  leave_to(0);
}

void ModuleCalls::mark_results() {
  std::vector<std::vector<jit::Value*>> results;
  for (const Call& call : ended_) {
    const auto is_later = [&](const jit::Use& use) {
      return use.user == graph_.return_node() || ancestor_in(use.user, graph_.block())->isAfter(call.last);
    };
    std::vector<jit::Value*>& own = results.emplace_back();
    jit::Value* last_made = nullptr;
    for (jit::Node* node = call.before; node != call.last;) {
      node = node->next();
      for (jit::Value* output : node->outputs()) {
        if (is_tensor(output->type())) {
          last_made = output;
          if (std::ranges::any_of(output->uses(), is_later)) {
            own.push_back(output);
          }
        }
      }
    }
    if (own.empty() && last_made != nullptr) {
      own.push_back(last_made);
    }
  }
  // Backwards, so that the mark of an inner call comes before that of the call around it.
  for (std::size_t i = ended_.size(); i-- > 0;) {
    if (!results[i].empty()) {
      create_end_of_flat_call(ended_[i].scope, results[i])->insertAfter(ended_[i].last);
    }
  }
}

}  // namespace cleave::exported
