#pragma once

#include <c10/core/StorageImpl.h>

#include <functional>
#include <vector>

#include "support/ids.h"

namespace cleave {

using Allocations = std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, Bytes>>;

/// The total size of the allocations that have not been freed.
Bytes live_bytes(const Allocations& allocations);

struct Observation {
  Allocations allocations;   ///< The storages that the call allocated. Some may have been freed since.
  Bytes most_allocated = 0;  ///< The call's peak of allocated bytes, its results included.
  double flops = 0;
  bool upper_bound = false;  ///< Some size depends on data, and is the largest possible.
  bool draws = false;        ///< Some kernel may have drawn random numbers.
};

/// Runs `call`, and follows each operator in it down to the kernels that a device would run.
///
/// Kernels that get meta tensors are sized by `infer_results`. The others run, and draw from a generator of their
/// own. Only this thread is affected. `with_autograd` leaves whole the operators that have a derivative of their own.
Observation observe(const std::function<void()>& call, bool with_autograd = false);

}  // namespace cleave
