#pragma once

#include "runtime/course.h"

namespace cleave {

/// Sets each step's `after` and `in_turn`, so that any schedule which heeds them computes what the method does.
///
/// Another rank gets a copy of a value. So a step that writes in place hands on anew what later steps will read of
/// it. Throws where copies would still miss a write.
void order_steps(Course& course, const jit::Module& split);

}  // namespace cleave
