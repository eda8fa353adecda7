#pragma once

#include <string>
#include <vector>

#include "export/bindings.h"
#include "export/pytree.h"

namespace cleave::exported {

/// One leaf of a method's arguments.
struct Leaf {
  JsonView spec;       ///< Its entry among the graph's inputs: a tensor, a symbolic int or a constant.
  std::string name{};  ///< As a user would write it: "x", or "batch['ids']".
  jit::Value* value = nullptr;
};

/// The arguments of an imported method.
struct Arguments {
  std::vector<c10::Argument> declared;
  std::vector<Pytree> trees;  ///< One for each that is declared.
  std::vector<Leaf> leaves;
};

/// Adds the arguments to the graph as inputs, and emits the code that takes them apart into their leaves. That code
/// raises if a list or a dict has other items than were exported. `specs` has one entry for each leaf.
Arguments emit_arguments(jit::Graph& graph, const JsonView& graph_module, const std::vector<JsonView>& specs,
                         jit::CompilationUnit& unit);

/// Arguments with the sizes that the export was made on. Their tensors have no data.
std::vector<c10::IValue> hinted_arguments(const Arguments& arguments, const JsonView& source, const Bindings& bindings);

/// Emits code that raises unless `holds`. The message joins `parts`, which are texts and the values of the graph.
void emit_require(jit::Value* holds, const std::vector<jit::NamedValue>& parts);

}  // namespace cleave::exported
