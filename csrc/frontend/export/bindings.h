#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "export/schema.h"

namespace cleave::exported {

/// The value of an argument that is a plain constant, such as {"as_int": 3}. Nothing for a name or a list.
std::optional<c10::IValue> read_constant(const Tagged& argument);

/// The IR value of each name in one graph of the JSON. A subgraph has names of its own.
class Bindings {
 public:
  /// With `location`, every device that the graph names is replaced by that one.
  Bindings(jit::Graph& graph, const JsonView& source, std::optional<c10::Device> location);

  /// Gives the name in an input or an output its value. A list of tensors is unpacked, and a constant needs no value.
  void bind(const JsonView& argument, jit::Value* value);
  /// The same for a flat list of values, of which a list of tensors takes several.
  void bind_all(const JsonView& arguments, const std::vector<jit::Value*>& values);

  /// An argument's value, or its items if it is a list. With `cast`, floating tensors are converted as by autocast.
  [[nodiscard]] jit::Value* read(const JsonView& argument, std::optional<at::ScalarType> cast = {}) const;
  [[nodiscard]] std::optional<std::vector<jit::Value*>> read_list(const JsonView& argument,
                                                                  std::optional<at::ScalarType> cast = {}) const;
  /// The items of a list, or any other argument as the only item.
  [[nodiscard]] std::vector<jit::Value*> read_items(const JsonView& argument) const;

  /// The dtype, sizes and device that the export recorded for a tensor.
  [[nodiscard]] JsonView meta(const std::string& tensor) const;

  [[nodiscard]] jit::Graph& graph() const { return graph_; }

 private:
  [[nodiscard]] jit::Value* read(const Tagged& argument, std::optional<at::ScalarType> cast) const;
  [[nodiscard]] jit::Value* named(const JsonView& name) const;
  void bind_tensor(const JsonView& tensor, jit::Value* value);

  jit::Graph& graph_;
  std::optional<c10::Device> location_;
  std::unordered_map<std::string, jit::Value*> values_;
  std::unordered_map<std::string, const Json*> metas_;
};

/// Whether autocast converts tensors of this dtype.
bool is_eligible_for_autocast(at::ScalarType dtype);

}  // namespace cleave::exported
