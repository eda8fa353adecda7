#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "runtime/executor/batches.h"

namespace cleave {

/// Finds which of a request's tensors are the batch, and which only happen to have as many rows, such as a scale for
/// each feature. Thread-safe.
///
/// If several tensors have as many rows as the first, it runs trials in which a subset of them is resized to two or
/// three rows. The batch is the one subset for which the model returns a result with that many rows.
class BatchFinder {
 public:
  /// Runs a request to its end, and throws if it fails.
  using Run = std::function<c10::IValue(const Inputs&)>;

  /// Returns nullopt unless exactly one subset works. The answer is cached for later requests of the same form.
  std::optional<BatchMask> find(const Inputs& inputs, const Run& run);

 private:
  std::mutex mutex_;
  /// Cached answers. A request's form is which tensors have as many rows as the first, and each tensor's `dim()`.
  std::map<std::pair<BatchMask, std::vector<std::int64_t>>, std::optional<BatchMask>> known_;
};

}  // namespace cleave
