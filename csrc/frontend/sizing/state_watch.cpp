#include "frontend/sizing/state_watch.h"

#include <algorithm>

#include "support/hash.h"

namespace cleave {
namespace {

class StateHasher {
 public:
  void add(const c10::IValue& value) {
    if (value.isList() || value.isTuple()) {
      add_all(items_of(value));
    } else if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict()) {
        add(entry.value());
      }
    } else if (value.isObject()) {
      if (seen_.insert(value.internalToPointer()).second) {
        add_all(value.toObjectRef().slots());
      }
    } else if (value.isScalar()) {
      shapes.add("number");
      numbers.add(describe(value));
    } else {
      shapes.add(value.isTensor() && is_plain(value.toTensor()) ? describe(value) : value.tagKind());
    }
  }

  Hash shapes;
  Hash numbers;

 private:
  void add_all(c10::ArrayRef<c10::IValue> items) {
    shapes.add(std::to_string(items.size()));
    for (const c10::IValue& item : items) {
      add(item);
    }
  }

  std::unordered_set<const void*> seen_;
};

/// Whether the method may do more to its state than overwrite the elements of tensors.
bool may_reshape_state(const MethodAnalysis& method) {
  return std::ranges::any_of(method.effects.order, [&](const jit::Node* node) {
    const std::vector<Operand>& operands = method.effects.of.at(node).operands;
    return node->kind() == prim::SetAttr || node->kind() == aten::resize_ ||
           std::ranges::count(operands, Write::kContainer, &Operand::write) > 0;
  });
}

/// Whether a number in the state may reach a branch, a loop or a size. One that only scales a tensor cannot.
bool numbers_steer(const MethodAnalysis& method) {
  std::unordered_set<const jit::Value*> from_state;
  for (const jit::Node* node : method.effects.order) {
    const Effect& effect = method.effects.of.at(node);
    bool takes_one = false;
    for (const Operand& operand : effect.operands) {
      if (!from_state.contains(operand.value())) {
        continue;
      }
      takes_one = true;
      const jit::Operator* op = effect.kind == TaskKind::kCompute ? node->maybeOperator() : nullptr;
      const bool only_scales = op != nullptr && !op->schema().is_vararg() && node->kind() != aten::arange &&
                               op->schema().arguments()[operand.argument()].type()->kind() == c10::TypeKind::NumberType;
      if (effect.kind == TaskKind::kRegion || (effect.kind == TaskKind::kCompute && !only_scales)) {
        return true;
      }
    }
    for (const jit::Value* output : node->outputs()) {
      if ((node->kind() == prim::GetAttr || takes_one) && !holds_tensors(output->type()) &&
          !is_module(output->type())) {
        from_state.insert(output);
      }
    }
  }
  // A number that leaves a block as its result is not followed further.
  return std::ranges::any_of(from_state, [](const jit::Value* value) {
    return std::ranges::any_of(value->uses(), [](const jit::Use& use) {
      return use.user->kind() == prim::Return && enclosing(use.user) != nullptr;
    });
  });
}

}  // namespace

StateWatch::StateWatch(const MethodAnalysis& method, Frame& frame) {
  const c10::ArrayRef<jit::Value*> inputs = method.program.graph->inputs();
  if (!inputs.empty() && method.program.attributes.contains(inputs[0]) && may_reshape_state(method)) {
    module_ = frame[inputs[0]].value;
    numbers_steer_ = numbers_steer(method);
  }
}

std::string StateWatch::form() const {
  StateHasher hasher;
  hasher.add(module_);
  return hasher.shapes.text() + (numbers_steer_ ? hasher.numbers.text() : "");
}

}  // namespace cleave
