#pragma once

#include "frontend/analysis.h"
#include "graph/placement.h"
#include "transform/split/layout.h"
#include "transform/split/relocate.h"

namespace cleave {

/// The attribute in which a split module carries its plan, so that every way of saving keeps it.
inline constexpr const char* kPlanAttribute = "_cleave_plan";

/// Builds the split module. The analysed methods call one function a stage; the root's other methods follow the
/// weights from device to device. `analysis` is used up, as its graphs become the new methods.
jit::Module rewrite(const jit::Module& module, Analysis analysis, const Layout& layout, Relocation relocation);

/// Whether a class is that of a split module, or has one among its submodules.
bool is_split(const c10::ClassType& type);

}  // namespace cleave
