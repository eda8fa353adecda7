#include <algorithm>
#include <ranges>

#include "alias/operators.h"
#include "ir/values.h"
#include "transform/prune/index/state.h"

namespace cleave {
namespace {

using jit::Node;
using Values = std::vector<jit::Value*>;
using ValueSet = std::unordered_set<const jit::Value*>;

/// Values in the order of their first mention.
struct Listing {
  Values values;
  ValueSet seen;

  void add(jit::Value* value) {
    if (seen.insert(value).second) {
      values.push_back(value);
    }
  }
};

std::vector<Node*> in_order(std::vector<Node*> nodes, const jit::Block* block) {
  std::ranges::transform(nodes, nodes.begin(), [&](Node* node) { return ancestor_in(node, block); });
  std::erase_if(nodes, [&](const Node* node) { return node == nullptr || node == block->return_node(); });
  std::ranges::sort(nodes, [](const Node* a, const Node* b) { return a != b && a->isBefore(b); });
  nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
  return nodes;
}

bool may_run_after(const Node* node, const Node* earlier) {
  const Node* loop = outermost_loop(node);
  return (loop != nullptr && loop == outermost_loop(earlier)) || (node != earlier && node->isAfter(earlier));
}

/// A call that is not inlined may return what the module keeps.
bool is_result_of_call(const jit::Value* value) {
  return value->node()->kind() == prim::CallMethod || value->node()->kind() == prim::CallFunction;
}

}  // namespace

std::vector<Node*> DependencyIndex::nodes() const {
  check();
  std::vector<Node*> nodes(block_->nodes().begin(), block_->nodes().end());
  std::erase_if(nodes, [&](const Node* node) { return !state_->nodes.contains(node); });
  return nodes;
}

Values DependencyIndex::reads(Node* node) const {
  check(node);
  Listing read;
  const auto take = [&](const auto& self, Node* user) -> void {
    for (Value* input : user->inputs()) {
      if (state_->values.contains(input) && !is_within(input->node(), node)) {
        read.add(input);
      } else if (input->node()->kind() == prim::ListConstruct && !state_->nodes.contains(input->node())) {
        self(self, input->node());
      }
    }
  };
  state_->for_each_within(node, [&](Node* each) {
    take(take, each);
    for (jit::Block* block : each->blocks()) {
      take(take, block->return_node());
    }
  });
  return read.values;
}

Values DependencyIndex::writes(Node* node) const {
  check(node);
  Listing written;
  for (Value* output : node->outputs()) {
    written.add(output);
  }
  state_->for_each_within(node, [&](Node* each) {
    for (const Operand& write : state_->writes_of(each)) {
      if (!is_within(write.value()->node(), node)) {
        written.add(write.value());
      }
    }
  });
  std::erase_if(written.values, [&](const Value* value) { return !state_->values.contains(value); });
  return written.values;
}

std::vector<Node*> DependencyIndex::readers(Value* value) const {
  check();
  state_->values.check(value);
  std::vector<Node*> users =
      in_order(c10::fmap(value->uses(), [&](const jit::Use& use) { return state_->reader_of(use); }), block_);
  std::erase_if(users, [&](const Node* user) { return is_within(value->node(), user); });
  return users;
}

std::vector<Node*> DependencyIndex::writers(Value* value) const {
  check();
  state_->values.check(value);
  Node* maker = value->node();
  const bool is_made = state_->nodes.contains(maker);
  std::vector<Node*> nodes;
  const auto add_writers = [&](Write kind) {
    for (const Value* alias : state_->aliases_of(value, kind)) {
      const auto hits = [&](const Operand& write) { return write.value() == alias && write.write == kind; };
      for (const jit::Use& use : alias->uses()) {
        if (state_->nodes.contains(use.user) && std::ranges::any_of(state_->writes_of(use.user), hits) &&
            (!is_made || may_run_after(use.user, maker))) {
          nodes.push_back(use.user);
        }
      }
    }
  };
  if (holds_mutables(value->type())) {
    add_writers(Write::kData);
  }
  if (holds_mutables(value->type()) && !is_one_tensor(value->type())) {
    add_writers(Write::kContainer);
  }
  if (is_made) {
    nodes.push_back(maker);
  }
  return in_order(std::move(nodes), block_);
}

DependencyIndex::Span DependencyIndex::between(const Values& start, const Values& end) const {
  for (const Values* values : {&start, &end}) {
    for (const Value* value : *values) {
      state_->values.check(value);
    }
  }
  const auto changes = [&](Node* node) {
    Values values = node->outputs().vec();
    state_->for_each_within(node, [&](Node* each) {
      for (const Operand& write : state_->writes_of(each)) {
        std::ranges::copy(state_->aliases_of(write.value(), write.write), std::back_inserter(values));
      }
    });
    return values;
  };
  // Starting with the values `from`, keeps each node that has one among its `near` values, and adds its `far` values.
  const auto sweep = [](auto&& nodes, const Values& from, const auto& near, const auto& far) {
    ValueSet set(from.begin(), from.end());
    for (Node*& node : nodes) {
      if (node == nullptr || std::ranges::none_of(near(node), [&](const Value* each) { return set.contains(each); })) {
        node = nullptr;
      } else {
        for (const Value* each : far(node)) {
          set.insert(each);
        }
      }
    }
  };
  const auto read = [&](Node* node) { return reads(node); };
  Span span{nodes(), {}, {}};
  if (!start.empty()) {
    sweep(span.nodes, start, read, changes);
  }
  if (!end.empty()) {
    sweep(std::views::reverse(span.nodes), end, changes, read);
  }
  std::erase(span.nodes, nullptr);

  const std::unordered_set<const Node*> members(span.nodes.begin(), span.nodes.end());
  const auto is_member = [&](Node* node) { return members.contains(ancestor_in(node, block_)); };
  const auto leaves = [&](Value* value) {
    return !is_member(value->node()) || state_->reserved.contains(value) || std::ranges::count(end, value) > 0 ||
           std::ranges::count(block_->outputs(), value) > 0 || !std::ranges::all_of(readers(value), is_member);
  };
  Listing inputs;
  Listing outputs;
  for (Node* node : span.nodes) {
    for (Value* value : reads(node)) {
      inputs.add(value);
    }
    for (Value* value : changes(node)) {
      const bool was_read = inputs.seen.contains(value);  // Other aliases from outside change with it.
      if (state_->values.contains(value) && (value->node() == node || was_read)) {
        outputs.add(value);
      }
    }
  }
  if (start.empty() && end.empty()) {
    for (Value* passed : block_->outputs()) {
      if (state_->values.contains(passed)) {
        inputs.add(passed);
        outputs.add(passed);
      }
    }
  }
  std::ranges::copy_if(inputs.values, std::back_inserter(span.inputs),
                       [&](Value* each) { return !is_member(each->node()); });
  std::ranges::copy_if(outputs.values, std::back_inserter(span.outputs), leaves);
  return span;
}

std::vector<DependencyIndex> DependencyIndex::blocks(Node* node) const {
  check(node);
  return c10::fmap(node->blocks(), [&](jit::Block* block) { return DependencyIndex(state_, block); });
}

std::optional<DependencyIndex> DependencyIndex::parent() const {
  Node* holder = owner();
  return holder == nullptr ? std::nullopt : std::optional(DependencyIndex(state_, holder->owningBlock()));
}

Node* DependencyIndex::owner() const {
  check();
  return block_->owningNode();
}

bool DependencyIndex::should_remove(Node* node) const {
  check(node);
  const auto is_wanted = [&](const Value* value) { return value->hasUses() || state_->reserved.contains(value); };
  const auto shows = [&](const Value* value) {
    const auto reads_later = [&](const jit::Use& use) {
      const bool passes_on = use.user->kind() == prim::Return && enclosing(use.user) != nullptr;
      return !passes_on && !is_within(use.user, node) && may_run_after(use.user, node);
    };
    return is_result_of_call(value) || state_->reserved.contains(value) ||
           std::ranges::any_of(value->uses(), reads_later);
  };
  const auto shifts_a_draw = [&](const Node* each) {
    if (!state_->draw_number.contains(each)) {
      return false;
    }
    const auto last = std::ranges::find_if(std::views::reverse(state_->draws),
                                           [&](const auto& draw) { return !is_within(draw.second, node); });
    return last != state_->draws.rend() && may_run_after(last->second, node);
  };
  bool stays = node->outputs().empty() || std::ranges::any_of(node->outputs(), is_wanted);
  if (!stays) {
    state_->for_each_within(node, [&](Node* each) {
      stays = stays || each->hasSideEffects() || communicates(each) || shifts_a_draw(each) ||
              (each != node &&
               std::ranges::any_of(each->outputs(), [&](auto* made) { return state_->reserved.contains(made); })) ||
              std::ranges::any_of(state_->writes_of(each), [&](const Operand& write) {
                const PointsToGraph& graph = state_->points_to.graph();
                return graph.any_external(graph.changed_by(write.value(), write.write)) ||
                       std::ranges::any_of(state_->aliases_of(write.value(), write.write), shows);
              });
    });
  }
  return !stays;
}

}  // namespace cleave
