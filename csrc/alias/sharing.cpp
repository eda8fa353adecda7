#include "alias/sharing.h"

#include <algorithm>
#include <unordered_set>

#include "alias/alias_edges.h"
#include "alias/operators.h"
#include "ir/values.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

bool is_container(const jit::Value* value) {
  return !is_one_tensor(value->type());
}

class Search {
 public:
  Search(jit::Value* start, bool containers_only) : containers_only_(containers_only), found_{start}, seen_{start} {}

  /// Two values may share memory if they may come from the same one.
  std::vector<jit::Value*> run() && {
    follow(from_);
    follow(into_);
    return std::move(found_);
  }

 private:
  using Edges = std::unordered_map<const jit::Value*, std::vector<jit::Value*>>;

  void follow(Edges& edges) {
    for (std::size_t next = 0; next < found_.size(); ++next) {
      jit::Value* value = found_[next];
      open(value->node());
      for (const jit::Use& use : value->uses()) {
        open(use.user);
        if (is_argument_list(use.user)) {
          for (const jit::Use& each : use.user->output()->uses()) {
            open(each.user);
          }
        }
      }
      for (jit::Value* other : edges[value]) {
        if ((!containers_only_ || is_container(other)) && seen_.insert(other).second) {
          found_.push_back(other);
        }
      }
    }
  }

  /// Notes a node's links. Those of a block's ends are its region's.
  void open(jit::Node* node) {
    node = node->kind() == prim::Param || node->kind() == prim::Return ? node->owningBlock()->owningNode() : node;
    if (node == nullptr || !opened_.insert(node).second) {
      return;
    }
    const TaskKind kind = computes_on_tensors(node) ? TaskKind::kCompute : TaskKind::kHost;
    Effect effect{node->blocks().empty() ? kind : TaskKind::kRegion, operands_of(node)};
    for (const AliasEdge& link : alias_edges_of(node, effect)) {
      from_[link.to].push_back(link.from);
      into_[link.from].push_back(link.to);
      if (is_container(link.from) && is_container(link.to) && link.operand == nullptr) {
        from_[link.from].push_back(link.to);
        into_[link.to].push_back(link.from);
      }
    }
  }

  bool containers_only_;
  std::vector<jit::Value*> found_;
  std::unordered_set<const jit::Value*> seen_;
  std::unordered_set<const jit::Node*> opened_;
  Edges from_;
  Edges into_;
};

}  // namespace

std::vector<Write> writes_in_place(jit::Node* node) {
  std::vector<Write> writes;
  for (const Operand& operand : node->blocks().empty() ? operands_of(node) : std::vector<Operand>()) {
    if (operand.written && !operand.value()->mustBeNone()) {
      const bool only_stores = !computes_on_tensors(node) && (!node->hasSideEffects() || node->kind() == prim::SetAttr);
      writes.push_back({operand.value(), is_container(operand.value()) && only_stores});
    }
  }
  return writes;
}

std::vector<jit::Value*> values_changed_by(const Write& write) {
  return Search(write.target, /*containers_only=*/write.rearranges).run();
}

std::vector<jit::Node*> writers_in_place(jit::Value* value) {
  std::vector<jit::Node*> writers;
  for (const bool rearranging : {false, true}) {
    if (!holds_mutables(value->type()) || (rearranging && !is_container(value))) {
      break;
    }
    for (const jit::Value* alias : Search(value, /*containers_only=*/rearranging).run()) {
      const auto hits = [&](const Write& write) { return write.target == alias && write.rearranges == rearranging; };
      for (const jit::Use& use : alias->uses()) {
        if (use.user->kind() != prim::Return && std::ranges::any_of(writes_in_place(use.user), hits)) {
          writers.push_back(use.user);
        }
      }
    }
  }
  return writers;
}

}  // namespace cleave
