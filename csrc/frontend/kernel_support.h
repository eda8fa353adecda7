#pragma once

#include "frontend/analysis.h"

namespace cleave {

/// Sets the `kernels` of a method's tasks, as far as their operators tell. Sizing adds what follows from the dtypes,
/// and from the operators that they decompose into.
void find_kernels(const MethodAnalysis& method, Analysis& analysis);

}  // namespace cleave
