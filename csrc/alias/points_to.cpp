#include "alias/points_to.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "alias/alias_edges.h"
#include "ir/values.h"

namespace cleave {
namespace {

/// Extends `found` by all that it reaches, breadth first. `neighbours(point, visit)` calls `visit` on each neighbour.
template <class Neighbours>
PointsToGraph::Points closure(const PointsToGraph& graph, PointsToGraph::Points found, Write kind,
                              const Neighbours& neighbours) {
  std::unordered_set<std::size_t> seen(found.begin(), found.end());
  for (std::size_t next = 0; next < found.size(); ++next) {
    neighbours(graph.points[found[next]], [&](std::size_t other) {
      if ((kind == Write::kData || !graph.points[other].is_tensor) && seen.insert(other).second) {
        found.push_back(other);
      }
    });
  }
  return found;
}

/// Identifies the attribute that a node reads or assigns: by its module if that is known, or else by its path from a
/// module that the graph takes. A module that is chosen at run time may be any.
std::pair<const void*, std::string> slot_key(const Program& program, const jit::Node* access) {
  const std::string& name = access->s(c10::attr::name);
  const jit::Value* module = access->input(0);
  if (const auto known = program.attributes.find(module); known != program.attributes.end()) {
    return {known->second.value.internalToPointer(), name};
  }
  std::string path = name;
  for (; module->node()->kind() == prim::GetAttr; module = module->node()->input()) {
    path.insert(0, module->node()->s(c10::attr::name) + ".");
  }
  if (module->node() == program.graph->param_node() && program.attributes.empty()) {
    return {module, path};
  }
  return {nullptr, name};
}

}  // namespace

PointsToGraph::Points PointsToGraph::origins_of(const jit::Value* value, Write kind) const {
  return closure(*this, {point_of.at(value)}, kind, [](const Point& point, const auto& visit) {
    for (const Edge& edge : point.from) {
      visit(edge.point);
    }
  });
}

PointsToGraph::Points PointsToGraph::reached_from(const Points& origins, Write kind) const {
  return closure(*this, origins, kind, [](const Point& point, const auto& visit) {
    for (const std::size_t target : point.into) {
      visit(target);
    }
  });
}

bool PointsToGraph::any_external(const Points& some) const {
  return std::ranges::any_of(some, [&](std::size_t point) { return points[point].is_external(); });
}

PointsToBuilder::PointsToBuilder(const Program& program, const std::unordered_set<const jit::Value*>& host_scalars)
    : program_(program),
      host_scalars_(host_scalars),
      any_tensor_argument_(add_point({.is_tensor = true, .root = PointsToGraph::Root::kArgument})),
      any_container_argument_(add_point({.root = PointsToGraph::Root::kArgument})) {
  for (jit::Value* input : program.graph->inputs()) {
    add_argument(input);
  }
  for_each_node(program.graph->block(), [&](jit::Node* node) { add_values(node); });
}

void PointsToBuilder::add_argument(jit::Value* argument) {
  const std::optional<std::size_t> point = add_value(argument);
  if (!point) {
    return;
  }
  graph_.points[*point].root = PointsToGraph::Root::kArgument;
  if (holds_tensors(argument->type())) {
    add_edge(any_tensor_argument_, *point);
  }
  if (!is_one_tensor(argument->type())) {
    add_edge(any_container_argument_, *point);
  }
}

PointsToBuilder::Edges PointsToBuilder::add_edges(jit::Node* node, Effect& effect) {
  added_.clear();
  for (const AliasEdge& edge : alias_edges_of(node, effect)) {
    connect(graph_.point_of.at(edge.from), graph_.point_of.at(edge.to), edge.operand);
  }
  if (!node->inputs().empty() && is_module(node->input(0)->type())) {
    connect_attribute(node);
  } else if (effect.kind == TaskKind::kHost || effect.kind == TaskKind::kGlue) {
    note_store(node, effect);
  }
  return added_;
}

void PointsToBuilder::remove_edges(const Edges& edges) {
  for (const auto& [from, to] : std::views::reverse(edges)) {  // From the back, where the newest edges are.
    std::vector<PointsToGraph::Edge>& sources = graph_.points[to].from;
    sources.erase(std::ranges::find(sources.rbegin(), sources.rend(), from, &PointsToGraph::Edge::point).base() - 1);
    std::vector<std::size_t>& targets = graph_.points[from].into;
    targets.erase(std::ranges::find(targets.rbegin(), targets.rend(), to).base() - 1);
  }
}

void PointsToBuilder::forget(const jit::Value* value) {
  if (const auto entry = graph_.point_of.extract(value)) {
    graph_.points[entry.mapped()].value = nullptr;
  }
}

void PointsToBuilder::add_edge(std::size_t from, std::size_t to, Operand* operand, bool backward) {
  graph_.points[to].from.push_back({from, operand, backward});
  graph_.points[from].into.push_back(to);
  added_.emplace_back(from, to);
}

std::size_t PointsToBuilder::add_point(PointsToGraph::Point point) {
  graph_.points.push_back(std::move(point));
  return graph_.points.size() - 1;
}

std::optional<std::size_t> PointsToBuilder::add_value(jit::Value* value) {
  if (!holds_mutables(value->type())) {
    return std::nullopt;
  }
  const bool on_host = host_scalars_.contains(value);
  const std::size_t point = add_point(
      {is_one_tensor(value->type()), on_host ? PointsToGraph::Root::kHost : PointsToGraph::Root::kLocal, value});
  graph_.point_of[value] = point;
  return point;
}

void PointsToBuilder::add_values(jit::Node* node) {
  for (jit::Value* output : node->outputs()) {
    const std::optional<std::size_t> point = add_value(output);
    if (!point || host_scalars_.contains(output)) {
      continue;
    }
    if (const auto attribute = program_.attributes.find(output); attribute != program_.attributes.end()) {
      add_source(*point, attribute->second.path, attribute->second.value, output);
    } else if (node->kind() == prim::Constant && !output->mustBeNone()) {
      add_source(*point, "", jit::toIValue(output).value_or(c10::IValue()), output);
    }
  }
  for (jit::Block* block : node->blocks()) {
    for (jit::Value* input : block->inputs()) {
      add_value(input);
    }
  }
}

/// Attributes share memory when they share a storage, or are one container.
void PointsToBuilder::add_source(std::size_t point, const std::string& name, const c10::IValue& value,
                                 jit::Value* read) {
  graph_.points[point].root = PointsToGraph::Root::kState;
  const auto share = [&](const void* memory) {
    const auto [first, is_new] = memory_points_.try_emplace(memory, point);
    if (!is_new && first->second != point) {
      add_edge(first->second, point);
      add_edge(point, first->second);
    }
  };
  if (value.isList() || value.isGenericDict() || value.isObject()) {
    share(value.internalToPointer());
  }
  bool has_tensors = false;
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    has_tensors = true;
    share(is_plain(tensor) ? static_cast<const void*>(tensor.storage().unsafeGetStorageImpl())
                           : tensor.unsafeGetTensorImpl());
  });
  if (has_tensors) {
    graph_.sources.push_back({point, name, value, read});
  }
}

void PointsToBuilder::connect(std::size_t from, std::size_t to, Operand* operand) {
  add_edge(from, to, operand);
  if (!graph_.points[from].is_tensor && !graph_.points[to].is_tensor && operand == nullptr) {
    add_edge(to, from, nullptr, /*backward=*/true);
  }
}

void PointsToBuilder::note_store(const jit::Node* node, const Effect& effect) {
  const auto is_stored = [](const Operand& each) { return !each.is_written() && holds_tensors(each.value()->type()); };
  for (const Operand& target : effect.operands) {
    if (target.is_written() && !is_tensor(target.value()->type()) && std::ranges::any_of(effect.operands, is_stored)) {
      graph_.stores[node] = graph_.point_of.at(target.value());
    }
  }
}

/// Models an attribute that the method assigns to as a container of one: SetAttr stores into it, GetAttr reads from it.
void PointsToBuilder::connect_attribute(jit::Node* node) {
  const bool writes = node->kind() == prim::SetAttr;
  if (!writes && node->kind() != prim::GetAttr) {
    return;
  }
  const jit::Value* value = writes ? node->input(1) : node->output();
  if (!graph_.point_of.contains(value) || value->mustBeNone()) {
    return;
  }
  const std::string& name = node->s(c10::attr::name);
  const auto owner = program_.attributes.find(node->input(0));
  const bool is_known = owner != program_.attributes.end();
  const auto [slot, is_new] = slots_.try_emplace(slot_key(program_, node), graph_.points.size());
  if (is_new) {
    add_point({.root = PointsToGraph::Root::kState});
    if (is_known) {
      const auto& [path, module] = owner->second;
      add_source(slot->second, child_path(path, name), module.toObjectRef().getAttr(name), nullptr);
    }
  }
  if (writes) {
    connect(graph_.point_of.at(value), slot->second);
    graph_.stores[node] = slot->second;
  } else {
    connect(slot->second, graph_.point_of.at(value));
  }
}

}  // namespace cleave
