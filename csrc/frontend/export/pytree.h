#pragma once

#include <functional>
#include <string>
#include <vector>

#include "export/schema.h"

/// An exported graph takes and returns flat lists of leaves. A pytree says how they nest in the model's own signature:
/// `forward(x, {"a": y, "b": 3})` has the leaves x, y and 3.
namespace cleave::exported {

struct Pytree {
  /// A class that TorchScript lacks, such as a dataclass or a ModelOutput, is a dict of its fields.
  enum class Kind : std::uint8_t { kLeaf, kTuple, kNamedTuple, kList, kDict };

  Kind kind = Kind::kLeaf;
  std::string name{};               ///< Of a named tuple's class.
  std::vector<c10::IValue> keys{};  ///< For each child: its key, its field's name, or its position.
  std::vector<Pytree> children{};
  std::size_t leaf = 0;  ///< A leaf's position among the leaves.
};

/// Reads `in_spec` or `out_spec`, and throws unless it has that many leaves. `graph_module` has named tuples' fields.
Pytree read_pytree(const JsonView& spec, const JsonView& graph_module, std::size_t leaves);

/// A key as it stands in a path: "ids", or "0".
std::string text_of_key(const c10::IValue& key);

/// The type of a tree whose leaves have these types. The classes of named tuples are added to `unit`.
c10::TypePtr type_of(const Pytree& tree, const std::vector<c10::TypePtr>& leaves, jit::CompilationUnit& unit);

/// Builds the tree from its leaves, as code and as a value.
jit::Value* emit_tree(jit::Graph& graph, const Pytree& tree, const std::vector<jit::Value*>& leaves,
                      jit::CompilationUnit& unit);
c10::IValue build_tree(const Pytree& tree, const std::vector<c10::IValue>& leaves);

}  // namespace cleave::exported
