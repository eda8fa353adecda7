#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "export/bindings.h"

namespace cleave::exported {

/// Emits the nodes of an exported graph that have no subgraph: operators, assertions, and arithmetic on sizes.
class OperatorEmitter {
 public:
  /// The `with` blocks that are open. They have no node in the IR, so each operator is emitted as it behaves in them.
  struct Context {
    std::map<c10::DeviceType, bool> autocast{};
    /// Inside `no_grad`: the tensors that came from outside it, whose gradients a write must not disturb.
    std::unordered_set<const jit::Value*> outside_no_grad{};
  };
  Context context;

  void emit(const JsonView& node, Bindings& bindings);

  /// The tensor that `value` is a view of, by the schemas of the operators that made it, or else `value`.
  [[nodiscard]] const jit::Value* base_of(const jit::Value* value) const;

 private:
  void emit_call(const JsonView& node, const c10::FunctionSchema& schema, Bindings& bindings);
  [[nodiscard]] std::optional<at::ScalarType> autocast_dtype(const JsonView& node, const c10::FunctionSchema& schema,
                                                             const Bindings& bindings) const;
  void protect_hidden_aliases(jit::Node* call, const std::vector<const jit::Value*>& targets);
  /// The bases of the tensors that a call writes to.
  [[nodiscard]] std::vector<const jit::Value*> written(const c10::FunctionSchema& schema,
                                                       const std::vector<jit::Value*>& inputs) const;

  std::unordered_map<const jit::Value*, const jit::Value*> bases_;
  std::unordered_set<const jit::Value*> hidden_aliases_;
  std::unordered_set<const jit::Value*>
      reinterpreted_;  ///< The bases of views with another dtype, which are copies here.
};

}  // namespace cleave::exported
