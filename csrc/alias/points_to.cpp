#include "alias/points_to.h"

#include <algorithm>
#include <map>
#include <optional>

#include "alias/alias_edges.h"
#include "ir/values.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

class FlowTracer {
 public:
  FlowTracer(const Program& program, Effects& effects) : program_(program), effects_(effects) {}

  PointsToGraph run() && {
    // The caller may pass one tensor twice, or two views of it.
    const std::size_t arguments = add_point({.is_tensor = true, .root = PointsToGraph::Root::kArgument});
    for (const jit::Value* input : program_.graph->inputs()) {
      if (const std::optional<std::size_t> point = add_value(input)) {
        flow_.points[*point].root = PointsToGraph::Root::kArgument;
        if (holds_tensors(input->type())) {
          flow_.points[*point].from.push_back({arguments, nullptr});
        }
      }
    }
    for_each_node(program_.graph->block(), [&](jit::Node* node) { add_values(node); });
    for (jit::Node* node : effects_.order) {
      Effect& effect = effects_.of.at(node);
      for (const AliasEdge& link : alias_edges_of(node, effect)) {
        connect(flow_.point_of.at(link.from), flow_.point_of.at(link.to), link.operand);
      }
      if (!node->inputs().empty() && is_module(node->input(0)->type())) {
        connect_attribute(node);
      } else if (effect.kind == TaskKind::kHost || effect.kind == TaskKind::kGlue) {
        note_store(node, effect);
      }
    }
    return std::move(flow_);
  }

 private:
  std::size_t add_point(PointsToGraph::Point point) {
    flow_.points.push_back(std::move(point));
    return flow_.points.size() - 1;
  }

  std::optional<std::size_t> add_value(const jit::Value* value) {
    if (!holds_mutables(value->type())) {
      return std::nullopt;
    }
    const bool on_host = effects_.host_scalars.contains(value);
    return flow_.point_of[value] = add_point(
               {is_one_tensor(value->type()), on_host ? PointsToGraph::Root::kHost : PointsToGraph::Root::kLocal});
  }

  void add_values(jit::Node* node) {
    for (jit::Value* output : node->outputs()) {
      const std::optional<std::size_t> point = add_value(output);
      if (!point || effects_.host_scalars.contains(output)) {
        continue;
      }
      if (const auto attribute = program_.attributes.find(output); attribute != program_.attributes.end()) {
        add_source(*point, attribute->second.path, attribute->second.value, output);
      } else if (node->kind() == prim::Constant && !output->mustBeNone()) {
        add_source(*point, "", jit::toIValue(output).value_or(c10::IValue()), output);
      }
    }
    for (const jit::Block* block : node->blocks()) {
      for (const jit::Value* input : block->inputs()) {
        add_value(input);
      }
    }
  }

  /// Attributes share memory when they share a storage, or are one container.
  void add_source(std::size_t point, const std::string& name, const c10::IValue& value, jit::Value* read) {
    flow_.points[point].root = PointsToGraph::Root::kState;
    const auto share = [&](const void* memory) {
      const auto [first, is_new] = memory_points_.try_emplace(memory, point);
      if (!is_new && first->second != point) {
        flow_.points[point].from.push_back({first->second, nullptr});
        flow_.points[first->second].from.push_back({point, nullptr});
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
      flow_.sources.push_back({point, name, value, read});
    }
  }

  void connect(std::size_t from, std::size_t to, Operand* operand = nullptr) {
    flow_.points[to].from.push_back({from, operand});
    if (!flow_.points[from].is_tensor && !flow_.points[to].is_tensor && operand == nullptr) {
      flow_.points[from].from.push_back({to, nullptr, /*backward=*/true});
    }
  }

  void note_store(const jit::Node* node, const Effect& effect) {
    const auto is_stored = [](const Operand& each) { return !each.written && holds_tensors(each.value()->type()); };
    for (const Operand& target : effect.operands) {
      if (target.written && !is_tensor(target.value()->type()) && std::ranges::any_of(effect.operands, is_stored)) {
        flow_.stores[node] = flow_.point_of.at(target.value());
      }
    }
  }

  /// An attribute that is rebound is a container of one.
  void connect_attribute(jit::Node* node) {
    const bool writes = node->kind() == prim::SetAttr;
    if (!writes && node->kind() != prim::GetAttr) {
      return;
    }
    const jit::Value* value = writes ? node->input(1) : node->output();
    if (!flow_.point_of.contains(value) || value->mustBeNone()) {
      return;
    }
    const std::string& name = node->s(c10::attr::name);
    const auto owner = program_.attributes.find(node->input(0));
    const bool is_known = owner != program_.attributes.end();
    const auto [slot, is_new] =
        slots_.try_emplace({is_known ? owner->second.value.internalToPointer() : nullptr, name}, flow_.points.size());
    if (is_new) {
      add_point({.root = PointsToGraph::Root::kState});
      if (is_known) {
        const auto& [path, module] = owner->second;
        add_source(slot->second, child_path(path, name), module.toObjectRef().getAttr(name), nullptr);
      }
    }
    if (writes) {
      connect(flow_.point_of.at(value), slot->second);
      flow_.stores[node] = slot->second;
    } else {
      connect(slot->second, flow_.point_of.at(value));
    }
  }

  const Program& program_;
  Effects& effects_;
  PointsToGraph flow_;
  std::unordered_map<const void*, std::size_t> memory_points_;
  std::map<std::pair<const void*, std::string>, std::size_t> slots_;
};

}  // namespace

PointsToGraph trace_flow(const Program& program, Effects& effects) {
  return FlowTracer(program, effects).run();
}

}  // namespace cleave
