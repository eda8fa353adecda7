#pragma once

#include "export/control_flow.h"
#include "export/module_calls.h"
#include "export/operators.h"

namespace cleave::exported {

/// Emits the nodes of an exported graph, and those of its subgraphs, into one IR graph.
class Translator {
 public:
  /// `source` is the program's outermost graph.
  Translator(jit::Graph& graph, const JsonView& source, ModuleCalls& calls, std::optional<c10::Device> location)
      : graph_(graph), listing_(source), calls_(calls), location_(location) {}

  /// Returns the graph's outputs. `bindings` has its inputs.
  Values translate(const JsonView& source, Bindings& bindings);

 private:
  Values emit_region(const JsonView& node, const std::string& kind, const Bindings& bindings);
  Values emit_no_grad(const Body& body, const Values& operands);
  Body body_of(const JsonView& argument);

  jit::Graph& graph_;
  Listing listing_;
  ModuleCalls& calls_;
  std::optional<c10::Device> location_;
  OperatorEmitter operators_;
};

/// "cond" for a node that calls torch.ops.higher_order.cond. Nothing for a node that is no higher-order operator.
std::optional<std::string> region_kind(const JsonView& node);

/// Whether a region of this kind is a `with` block, whose body runs once.
bool is_wrapper(const std::string& kind);

}  // namespace cleave::exported
