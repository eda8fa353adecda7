#pragma once

#include <cleave/inputs.h>

#include <functional>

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

Inputs with_batch_replaced(const Inputs& inputs, const BatchMask& mask,
                           const std::function<at::Tensor(const at::Tensor&)>& replace);

/// Cuts the tensors in `mask` into at most `count` micro-batches. Every micro-batch gets the other tensors whole.
Batches cut_batch(const Inputs& inputs, const BatchMask& mask, std::int64_t count);

/// Concatenates micro-batch results. Throws unless result i's tensors have `rows[i]` rows and all other values agree.
c10::IValue join_batches(const std::vector<c10::IValue>& results, const std::vector<std::int64_t>& rows);

}  // namespace cleave
