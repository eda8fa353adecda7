#pragma once

#include "transform/prune/places.h"

namespace cleave {

/// A place, pinned into the graph by one node at each site. That node only uses the values there, and for an input
/// has its name as an attribute.
struct Criterion {
  Place place;
  std::vector<jit::Node*> probes{};
  c10::TypePtr type{};
  /// For an input, and each of its probes: the values that take over from the probe's, which have no source. A tuple
  /// is cut field by field. A field that is a constant has none.
  std::vector<std::vector<jit::Value*>> stand_ins{};

  /// One of the method's own arguments, which needs no probe to be an input.
  [[nodiscard]] bool is_argument() const { return place.kind == Place::Kind::kArgument && place.parts.empty(); }
};

struct Criteria {
  std::vector<Criterion> outputs;
  std::vector<Criterion> inputs;
};

/// Marks the outputs, cuts the graph at the inputs, and takes away its own result.
Criteria mark_criteria(const std::shared_ptr<jit::Graph>& graph, const std::vector<Place>& outputs,
                       const std::vector<Place>& inputs);

/// Emits the fields of nested tuples, in order. Any other value is its own only field.
std::vector<jit::Value*> emit_fields(jit::Value* value);

}  // namespace cleave
