#pragma once

#include <cleave/inputs.h>

#include <functional>
#include <map>
#include <mutex>

namespace cleave {

/// A request's arguments, cut along the first dimension into micro-batches, and the number of rows in each.
struct Batches {
  std::vector<Inputs> inputs;
  std::vector<std::int64_t> rows;
};

/// For each tensor of a request, in order, whether it is part of the batch.
using BatchMask = std::vector<bool>;

/// The batch size: `size(0)` of the first tensor that has dimensions, or 0 if there is none.
std::int64_t rows_of(const Inputs& inputs);
BatchMask as_long_as_the_batch(const Inputs& inputs);

/// The sets of tensors that may be the batch, given those that have as many rows as the first. The first has them all.
std::vector<BatchMask> choices_among(const BatchMask& candidates);

/// Replaces each tensor. Arguments are copied separately, so `replace` sees a tensor passed as two arguments twice.
Inputs map_tensors(const Inputs& inputs, const std::function<at::Tensor(const at::Tensor&)>& replace);

Inputs with_batch_replaced(const Inputs& inputs, const BatchMask& mask,
                           const std::function<at::Tensor(const at::Tensor&)>& replace);

/// Cuts the tensors in `mask` into at most `count` micro-batches. Every micro-batch gets the other tensors whole.
Batches cut_batch(const Inputs& inputs, const BatchMask& mask, std::int64_t count);

/// Concatenates micro-batch results. Throws unless result i's tensors have `rows[i]` rows and all other values agree.
c10::IValue join_batches(const std::vector<c10::IValue>& results, const std::vector<std::int64_t>& rows);

/// Concatenates the tensors in `mask` of requests that are alike in all else.
Inputs join_requests(const std::vector<const Inputs*>& requests, const BatchMask& mask);

/// Copies some rows out of the result of a batch of `all` rows. A view would let its owner read the others.
c10::IValue copy_rows(const c10::IValue& result, std::int64_t first, std::int64_t count, std::int64_t all);

/// For a model that the user vouches for, finds which of a request's tensors are the batch, and which only happen to
/// have as many rows, such as a scale for each feature. Thread-safe.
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
