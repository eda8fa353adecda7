#include "transform/prune/containers.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <unordered_set>

#include "ir/lists.h"

namespace cleave {
namespace {

std::optional<std::string> key_of(const jit::Value* value) {
  const c10::IValue key = jit::toIValue(value).value_or(c10::IValue());
  if (key.isInt()) {
    return std::to_string(key.toInt());
  }
  return key.isString() ? std::optional(key.toStringRef()) : std::nullopt;
}

/// Whether a node packs or unpacks a tuple, and its results lead only to more such nodes, so that nothing needs it.
bool is_bypassed(const jit::Node* node) {
  std::unordered_set<const jit::Node*> seen{node};
  for (std::vector<const jit::Node*> open{node}; !open.empty();) {
    const jit::Node* next = open.back();
    open.pop_back();
    if (next->kind() != prim::TupleConstruct && next->kind() != prim::TupleUnpack && next->kind() != prim::TupleIndex) {
      return false;
    }
    for (const jit::Value* output : next->outputs()) {
      for (const jit::Use& use : output->uses()) {
        if (seen.insert(use.user).second) {
          open.push_back(use.user);
        }
      }
    }
  }
  return true;
}

/// Whether a use of a list or a dict leaves its contents known.
bool is_plain_use(const jit::Use& use, const jit::Node* container) {
  const jit::Node* user = use.user;
  const bool is_beside = user->owningBlock() == container->owningBlock();
  if (use.offset == 0 && user->kind() == aten::append) {
    return is_beside && !user->output()->hasUses();
  }
  if (use.offset == 0 && user->kind() == aten::_set_item) {
    return is_beside && container->kind() == prim::DictConstruct && key_of(user->input(1));
  }
  return is_bypassed(user) || user->kind() == prim::ListUnpack ||
         (use.offset == 0 && user->kind() == aten::__getitem__) || only_looks_at(use);
}

class ContainerReader {
 public:
  Misses run(jit::Graph& graph) && {
    for_each_node(graph.block(), [&](jit::Node* node) {
      const jit::NodeKind kind = node->kind();
      if (kind == prim::TupleConstruct || kind == prim::ListConstruct || kind == prim::DictConstruct) {
        construct(node);
      } else if (!node->inputs().empty() && sequences_.contains(node->input(0))) {
        use_sequence(node, sequences_.at(node->input(0)));
      } else if (!node->inputs().empty() && dicts_.contains(node->input(0))) {
        use_dict(node, dicts_.at(node->input(0)));
      }
    });
    return std::move(misses_);
  }

 private:
  using Dict = std::map<std::string, jit::Value*>;

  void construct(jit::Node* node) {
    if (node->kind() != prim::TupleConstruct &&
        !std::ranges::all_of(node->output()->uses(), [&](const jit::Use& use) { return is_plain_use(use, node); })) {
      return;
    }
    if (node->kind() != prim::DictConstruct) {
      sequences_[node->output()] = node->inputs().vec();
      return;
    }
    Dict dict;
    for (std::size_t i = 0; i < node->inputs().size(); i += 2) {
      const std::optional<std::string> key = key_of(node->input(i));
      if (!key) {
        return;
      }
      dict[*key] = node->input(i + 1);
    }
    dicts_[node->output()] = std::move(dict);
  }

  void use_sequence(jit::Node* node, std::vector<jit::Value*>& items) {
    const jit::NodeKind kind = node->kind();
    if (kind == aten::append) {
      items.push_back(node->input(1));
    } else if ((kind == prim::TupleUnpack || kind == prim::ListUnpack) && node->outputs().size() == items.size()) {
      for (std::size_t i = 0; i < items.size(); ++i) {
        node->output(i)->replaceAllUsesWith(items[i]);
      }
    } else if (kind == prim::TupleIndex || kind == aten::__getitem__) {
      const auto count = static_cast<std::int64_t>(items.size());
      const std::optional<std::int64_t> at = jit::constant_as<std::int64_t>(node->input(1));
      if (at && *at >= -count && *at < count) {
        node->output()->replaceAllUsesWith(items[(*at + count) % count]);
      } else if (at) {
        misses_[node] = {count == 0 ? "none" : "0 to " + std::to_string(count - 1)};
      }
    }
  }

  void use_dict(jit::Node* node, Dict& dict) {
    const bool reads = node->kind() == aten::__getitem__;
    const std::optional<std::string> key =
        reads || node->kind() == aten::_set_item ? key_of(node->input(1)) : std::nullopt;
    if (key && !reads) {
      dict[*key] = node->input(2);
    } else if (key && dict.contains(*key)) {
      node->output()->replaceAllUsesWith(dict.at(*key));
    } else if (key) {
      std::ranges::copy(std::views::keys(dict), std::back_inserter(misses_[node]));
    }
  }

  std::unordered_map<const jit::Value*, std::vector<jit::Value*>> sequences_;
  std::unordered_map<const jit::Value*, Dict> dicts_;
  Misses misses_;
};

}  // namespace

Misses see_through_containers(jit::Graph& graph) {
  ContainerReader().run(graph);  // The first pass uncovers the lists and dicts that travel in tuples.
  return ContainerReader().run(graph);
}

}  // namespace cleave
