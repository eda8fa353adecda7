#pragma once

#include "transform/pipeline/execution_plan.h"

namespace cleave {

/// Sets each segment's `after` and `in_turn`, so that any schedule which heeds them computes what the method does.
///
/// Another rank gets a copy of a value. So a segment that writes in place hands on anew what later segments will read
/// of it. Throws where copies would still miss a write.
void order_segments(ExecutionPlan& execution, const jit::Module& split);

}  // namespace cleave
