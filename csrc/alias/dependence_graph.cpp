#include "alias/dependence_graph.h"

#include <algorithm>
#include <limits>

#include "ir/values.h"

namespace cleave {
namespace {

constexpr std::size_t kForever = std::numeric_limits<std::size_t>::max();

std::size_t horizon(const Effects& effects, const jit::Node* reader) {
  const jit::Node* loop = outermost_loop(reader);
  return loop == nullptr ? effects.of.at(reader).position - 1 : effects.of.at(loop).end;
}

class DependenceFinder {
 public:
  DependenceFinder(const Program& program, const Effects& effects, const Locations& locations)
      : program_(program), effects_(effects), locations_(locations), histories_(locations.size()) {
    result_.writers = decltype(result_.writers)(locations.size());
  }

  DependenceGraph run(const std::function<bool(const jit::Node*)>& counts) && {
    for (const jit::Value* input : program_.graph->inputs()) {
      id(input);
    }
    add_block(program_.graph->block());
    for (const jit::Node* node : effects_.order) {
      add_writes(node);
      if (node->kind() == aten::manual_seed || (effects_.of.at(node).draws && counts(node))) {
        result_.draws.push_back({node, extend(draws_, node)});
      }
    }
    for (const jit::Node* node : effects_.order) {
      add_reads(node);
    }
    result_.needs = {result_.items.size(), [&](const auto& add) {
                       for (const auto& edge : edges_) {
                         add(edge.first, edge.second);
                       }
                     }};
    result_.needed_by = {result_.items.size(), [&](const auto& add) {
                           for (const auto& edge : edges_) {
                             add(edge.second, edge.first);
                           }
                         }};
    return std::move(result_);
  }

 private:
  /// The writes to one location, attribute or generator, by position. Each entry's item depends on its write and on the
  /// entry before it, so a read needs only one edge to depend on all earlier writes.
  using History = std::vector<std::pair<std::size_t, ItemId>>;

  ItemId id(const void* key, DependenceGraph::Item item) {
    const auto [found, is_new] = result_.id_of.try_emplace(key, result_.items.next_id());
    return is_new ? result_.items.add(item) : found->second;
  }
  ItemId id(const jit::Node* node) { return id(node, {.node = node}); }
  ItemId id(const jit::Value* value) { return id(value, {.value = value}); }
  /// A block's item stands for all the nodes in the block that raise.
  ItemId id(const jit::Block* block) { return id(block, {}); }

  void need(const auto* who, const auto* what) {
    const ItemId first = id(who);
    edges_.emplace_back(first, id(what));
  }

  void add_block(const jit::Block* block) {
    for (const jit::Node* node : block->nodes()) {
      id(node);
      if (const jit::Node* region = block->owningNode()) {
        need(node, region);
      }
      for (const jit::Value* output : node->outputs()) {
        need(output, node);
      }
      if (node->blocks().empty()) {
        add_operation(node);
      } else {
        add_region(node);
      }
    }
  }

  void add_operation(const jit::Node* node) {
    for (const jit::Value* input : node->inputs()) {
      need(node, input);
    }
    if (node->kind() == prim::RaiseException) {
      need(node->owningBlock(), node);
    } else if (node->kind() == prim::Enter) {
      entered_.push_back(node);
    } else if (node->kind() == prim::Exit && !entered_.empty()) {
      need(entered_.back(), node);
      need(node, entered_.back());
      entered_.pop_back();
    } else if (const DependenceGraph::Slot* slot = slot_of(node)) {
      edges_.emplace_back(id(node), slot->id);
    }
  }

  void add_region(const jit::Node* node) {
    const bool loops = node->kind() == prim::Loop;
    for (const jit::Value* input : node->inputs().slice(0, loops ? 2 : 1)) {
      need(node, input);
    }
    for (const jit::Block* block : node->blocks()) {
      add_block(block);
      need(node->owningBlock(), block);
      for (const jit::Value* input : block->inputs()) {
        need(input, node);
      }
      if (loops) {
        need_result(node, block, 0);
      }
      for (std::size_t i = 0; i < node->outputs().size(); ++i) {
        if (loops) {
          need(node->output(i), block->inputs()[i + 1]);
          need(block->inputs()[i + 1], node->input(i + 2));
          need_result(block->inputs()[i + 1], block, i + 1);
        } else {
          need_result(node->output(i), block, i);
        }
      }
    }
  }

  /// A block's result is Uninitialized only where the block raises, so keeping that result must keep the raise.
  void need_result(const auto* who, const jit::Block* block, std::size_t result) {
    need(who, block->outputs()[result]);
    if (block->outputs()[result]->node()->kind() == prim::Uninitialized) {
      need(who, block);
    }
  }

  const DependenceGraph::Slot* slot_of(const jit::Node* node) {
    if ((node->kind() != prim::GetAttr && node->kind() != prim::SetAttr) || !is_module(node->input(0)->type())) {
      return nullptr;
    }
    const auto& [path, module] = program_.attributes.at(node->input(0));
    const std::string& name = node->s(c10::attr::name);
    const auto [found, is_new] = result_.slots.try_emplace({module.internalToPointer(), name});
    if (is_new) {
      found->second = {result_.items.add({}), {child_path(path, name), module.toObjectRef().getAttr(name)}};
    }
    return &found->second;
  }

  ItemId extend(History& history, const jit::Node* writer) {
    const ItemId step = result_.items.add({});
    edges_.emplace_back(step, id(writer));
    if (!history.empty()) {
      edges_.emplace_back(step, history.back().second);
    }
    return history.emplace_back(effects_.of.at(writer).position, step).second;
  }

  void read(const History& history, const jit::Node* reader, std::size_t until) {
    const auto next = std::ranges::upper_bound(history, until, {}, &History::value_type::first);
    if (next != history.begin()) {
      edges_.emplace_back(id(reader), std::prev(next)->second);
    }
  }

  /// Writes to the module's state by dormant nodes, which run only in another mode (train or eval), are left out.
  void add_writes(const jit::Node* node) {
    const Effect& effect = effects_.of.at(node);
    const bool dormant = effects_.is_dormant(node);
    if (const DependenceGraph::Slot* slot = slot_of(node);
        slot != nullptr && node->kind() == prim::SetAttr && !dormant) {
      extend(assignments_[slot], node);
    }
    if (node->kind() == aten::backward) {
      extend(gradients_, node);
    }
    for (const Operand& operand : effect.operands) {
      if (!operand.is_written_now()) {
        continue;
      }
      for (const LocationId location : locations_.written(operand)) {
        result_.writers[location].push_back(node);
        if (!dormant || locations_.owner(location) != PointsToGraph::Root::kState) {
          extend(histories_[location], node);
        }
      }
    }
  }

  void add_reads(const jit::Node* node) {
    const Effect& effect = effects_.of.at(node);
    if (effect.kind == TaskKind::kRegion) {
      return;
    }
    if (const DependenceGraph::Slot* slot = slot_of(node); slot != nullptr && node->kind() == prim::GetAttr) {
      read(assignments_[slot], node, kForever);
    }
    if (node->kind() == prim::grad) {
      read(gradients_, node, kForever);
    }
    if (effect.draws) {
      read(draws_, node, horizon(effects_, node));
    }
    for (const Operand& operand : effect.operands) {
      for (const LocationId location : locations_.of(operand.value())) {
        if (!histories_[location].empty()) {
          read(histories_[location], node, horizon(effects_, locations_, node, operand.value()));
        }
      }
    }
  }

  const Program& program_;
  const Effects& effects_;
  const Locations& locations_;
  DependenceGraph result_;
  std::vector<std::pair<ItemId, ItemId>> edges_;
  IdVector<LocationId, History> histories_;
  std::unordered_map<const DependenceGraph::Slot*, History> assignments_;
  History draws_;
  History gradients_;
  std::vector<const jit::Node*> entered_;
};

}  // namespace

DependenceGraph find_dependences(const Program& program, const Effects& effects, const Locations& locations,
                                 const std::function<bool(const jit::Node*)>& counts) {
  return DependenceFinder(program, effects, locations).run(counts);
}

void add_reachable(const Rows<ItemId, ItemId>& edges, std::span<const ItemId> starts, ItemSet& set) {
  for (std::vector<ItemId> pending(starts.begin(), starts.end()); !pending.empty();) {
    const ItemId next = pending.back();
    pending.pop_back();
    if (!set[next]) {
      set[next] = true;
      pending.insert(pending.end(), edges[next].begin(), edges[next].end());
    }
  }
}

std::size_t horizon(const Effects& effects, const Locations& locations, const jit::Node* reader,
                    const jit::Value* value) {
  return locations.may_be_state(value) ? kForever : horizon(effects, reader);
}

}  // namespace cleave
