#pragma once

#include <functional>

#include "core/ids.h"

namespace cleave {

struct Observation {
  Bytes most_allocated = 0;  ///< The most that the call held at once, its results included.
  double flops = 0;
  bool upper_bound = false;  ///< Some size depends on data, and is the largest possible.
  bool draws = false;        ///< Some kernel may have drawn random numbers.
};

/// Runs `call`, and follows each operator in it down to the kernels that a device would run.
///
/// Kernels that get meta tensors are sized by `infer_results`. The others run, and draw from a generator of their
/// own. Only this thread is affected.
Observation observe(const std::function<void()>& call);

}  // namespace cleave
