#pragma once

#include "transform/prune/places.h"

namespace cleave {

/// A slicing criterion: a place that the user named as an output or an input. A probe node at each of its sites uses
/// the values there, and so tracks them through edits of the graph. An input's probe has the name as an attribute.
struct Criterion {
  Place place;
  std::vector<jit::Node*> probes{};
  c10::TypePtr type{};
  /// For each probe of an input: the placeholders that replace the probed values in their users. A tuple is cut field
  /// by field, and a constant field has null.
  std::vector<std::vector<jit::Value*>> stand_ins{};

  /// Whether the place is a whole argument of the method, which needs no probe to be an input.
  [[nodiscard]] bool is_argument() const { return place.kind == Place::Kind::kArgument && place.parts.empty(); }
};

struct Criteria {
  std::vector<Criterion> outputs;
  std::vector<Criterion> inputs;
};

/// Inserts the probes of all criteria, cuts the graph at the inputs, and removes the graph's own result.
Criteria mark_criteria(const std::shared_ptr<jit::Graph>& graph, const std::vector<Place>& outputs,
                       const std::vector<Place>& inputs);

/// Emits the fields of nested tuples, in order. Any other value is its own only field.
std::vector<jit::Value*> emit_fields(jit::Value* value);

}  // namespace cleave
