#pragma once

#include "export/importer.h"
#include "transform/split/rewrite.h"

namespace cleave::exported {

/// An exported program in which each weight and each operator has the device that a plan gives it, with a `_to_copy`
/// wherever a tensor changes devices. It has no stages, and its nodes keep the source's order.
struct PlacedProgram {
  struct Weight {
    WeightSpec spec;
    at::Tensor tensor;  ///< The module's own, wherever that is.
    c10::Device home;
  };

  std::string json;
  std::vector<Weight> weights;
};

/// `module` must have been imported from an exported program. Throws for a plan that such a program cannot express.
PlacedProgram place_program(const jit::Module& module, const Plan& plan, const Analysis& analysis);

}  // namespace cleave::exported
