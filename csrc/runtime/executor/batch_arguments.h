#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "runtime/executor/batches.h"

namespace cleave {

/// Tells a request's batch from tensors that only happen to be as long, such as a scale for each feature. Threads may
/// share one.
///
/// Where several tensors are as long as the first, it tries the model on a few rows of some of them, with the others
/// whole. The batch is the one choice on which the model gives a result for each row.
class BatchFinder {
 public:
  /// Runs a request to its end, and throws if it fails.
  using Run = std::function<c10::IValue(const Inputs&)>;

  /// Nothing, unless exactly one choice works. The answer is kept for later requests of the same form.
  std::optional<BatchMask> find(const Inputs& inputs, const Run& run);

 private:
  std::mutex mutex_;
  /// By the tensors that are as long as the first, and by the number of dimensions of each tensor.
  std::map<std::pair<BatchMask, std::vector<std::int64_t>>, std::optional<BatchMask>> known_;
};

}  // namespace cleave
