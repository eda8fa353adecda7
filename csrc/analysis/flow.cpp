#include "analysis/flow.h"

#include <map>
#include <optional>

#include "analysis/operators.h"
#include "analysis/values.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

class FlowTracer {
 public:
  FlowTracer(const Program& program, Effects& effects) : program_(program), effects_(effects) {}

  Flow run() && {
    // The caller may pass one tensor twice, or two views of it.
    const std::size_t arguments = add_point({.is_tensor = true, .root = Flow::Root::kArgument});
    for (const jit::Value* input : program_.graph->inputs()) {
      if (const std::optional<std::size_t> point = add_value(input)) {
        flow_.points[*point].root = Flow::Root::kArgument;
        if (holds_tensors(input->type())) {
          flow_.points[*point].from.push_back({arguments, nullptr});
        }
      }
    }
    for_each_node(program_.graph->block(), [&](jit::Node* node) { add_values(node); });
    for (jit::Node* node : effects_.order) {
      Effect& effect = effects_.of.at(node);
      if (effect.kind == TaskKind::kRegion) {
        connect_region(node);
      } else if (effect.kind == TaskKind::kCompute) {
        connect_views(node, effect);
      } else if (!node->inputs().empty() && is_module(node->input(0)->type())) {
        connect_attribute(node);
      } else {
        connect_host(node, effect);
      }
    }
    return std::move(flow_);
  }

 private:
  std::size_t add_point(Flow::Point point) {
    flow_.points.push_back(std::move(point));
    return flow_.points.size() - 1;
  }

  std::optional<std::size_t> add_value(const jit::Value* value) {
    if (!holds_mutables(value->type())) {
      return std::nullopt;
    }
    const bool on_host = effects_.host_scalars.contains(value);
    return flow_.point_of[value] =
               add_point({is_one_tensor(value->type()), on_host ? Flow::Root::kHost : Flow::Root::kLocal});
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
    flow_.points[point].root = Flow::Root::kState;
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

  void connect(const jit::Value* from, const jit::Value* to, Operand* operand = nullptr) {
    const bool unrelated = (is_one_tensor(from->type()) && !holds_tensors(to->type())) ||
                           (is_one_tensor(to->type()) && !holds_tensors(from->type()));
    // One placeholder serves many unrelated branches, and must not join them.
    if (flow_.point_of.contains(from) && flow_.point_of.contains(to) && !unrelated && !from->mustBeNone() &&
        from->node()->kind() != prim::Uninitialized) {
      connect(flow_.point_of.at(from), flow_.point_of.at(to), operand);
    }
  }

  void connect_region(jit::Node* node) {
    for (std::size_t i = 0; i < node->outputs().size(); ++i) {
      if (node->kind() == prim::If) {
        connect(node->blocks()[0]->outputs()[i], node->output(i));
        connect(node->blocks()[1]->outputs()[i], node->output(i));
        continue;
      }
      const jit::Block* body = node->blocks()[0];
      connect(node->input(i + 2), body->inputs()[i + 1]);
      connect(body->outputs()[i + 1], body->inputs()[i + 1]);
      connect(body->inputs()[i + 1], node->output(i));
    }
  }

  void connect_views(const jit::Node* node, Effect& effect) {
    for (Operand& operand : effect.operands) {
      if (operand.viewed && !effect.consumes) {
        for (const jit::Value* output : node->outputs()) {
          connect(operand.value(), output, &operand);
        }
        for (const Operand& target : effect.operands) {  // `set_` makes one input a view of another.
          if (target.written && !operand.written) {
            connect(operand.value(), target.value(), &operand);
          }
        }
      }
    }
  }

  /// Host work may put any input into any result, or into the container that it writes to.
  void connect_host(const jit::Node* node, const Effect& effect) {
    for (const Operand& operand : effect.operands) {
      const bool is_new_scalar = is_scalar_arithmetic(node) && is_tensor(operand.value()->type()) && !operand.viewed;
      for (const jit::Value* output : node->outputs()) {
        if (!is_new_scalar) {
          connect(operand.value(), output);
        }
      }
      for (const Operand& target : effect.operands) {
        if (target.written && !operand.written && !is_tensor(target.value()->type())) {
          connect(operand.value(), target.value());
          if (holds_tensors(operand.value()->type())) {
            flow_.stores[node] = flow_.point_of.at(target.value());
          }
        }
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
      add_point({.root = Flow::Root::kState});
      if (is_known) {
        const auto& [path, module] = owner->second;
        add_source(slot->second, path.empty() ? name : path + "." + name, module.toObjectRef().getAttr(name), nullptr);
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
  Flow flow_;
  std::unordered_map<const void*, std::size_t> memory_points_;
  std::map<std::pair<const void*, std::string>, std::size_t> slots_;
};

}  // namespace

Flow trace_flow(const Program& program, Effects& effects) {
  return FlowTracer(program, effects).run();
}

}  // namespace cleave
