#pragma once

#include <c10/core/StorageImpl.h>

#include <functional>
#include <vector>

#include "frontend/sizing/counts.h"
#include "support/ids.h"

namespace cleave {

using Allocations = std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, Bytes>>;

/// The total size of the allocations that have not been freed.
Bytes live_bytes(const Allocations& allocations);

struct Observation {
  Allocations allocations{};  ///< The storages that the call allocated. Some may have been freed since.
  Bytes most_allocated = 0;   ///< The call's peak of allocated bytes, its results included.
  double flops = 0;
  std::optional<std::int64_t> count{};  ///< Some kernel's size depends on data, and was taken to be this.
  bool has_count = false;               ///< Some kernel's size depends on data, whether or not it was replaced.
  bool draws = false;                   ///< Some kernel may have drawn random numbers.
  bool lacks_cuda_kernel = false;
  Bytes cuda_temporaries = 0;  ///< What CUDA would need on top of `most_allocated`.
};

struct ProbeOptions {
  bool with_autograd = false;  ///< Leaves whole the operators that have a derivative of their own.
  bool with_trials = true;     ///< Finds what each kernel allocates inside itself. See trial.h.
  CountChoice counts{};
  bool replaces_counts = false;  ///< `counts` holds for real tensors too, and not only for meta tensors.
  bool fills_masks = false;      ///< `any` and `sum` find every element of a mask set.
};

/// Runs `call`, and follows each operator in it down to the kernels that a device would run.
///
/// Kernels that get meta tensors are sized by `infer_results`. The others run, and draw from a generator of their
/// own. Only this thread is affected.
Observation observe(const std::function<void()>& call, const ProbeOptions& options = {});

}  // namespace cleave
