#pragma once

#include <cleave/inputs.h>

#include <functional>

namespace cleave {

/// A request's arguments, cut along the first dimension.
struct Batches {
  std::vector<Inputs> inputs;
  std::vector<std::int64_t> rows;
};

/// For each tensor of a request, in order, whether it is part of the batch.
using BatchMask = std::vector<bool>;

/// The length of the first tensor that has one.
std::int64_t rows_of(const Inputs& inputs);
BatchMask as_long_as_the_batch(const Inputs& inputs);

Inputs with_batch_replaced(const Inputs& inputs, const BatchMask& mask,
                           const std::function<at::Tensor(const at::Tensor&)>& replace);

/// Up to `count` parts. The tensors outside the mask go to each whole.
Batches cut_batch(const Inputs& inputs, const BatchMask& mask, std::int64_t count);

/// Throws unless each tensor of a result has its part's rows, and all else is equal.
c10::IValue join_batches(const std::vector<c10::IValue>& results, const std::vector<std::int64_t>& rows);

}  // namespace cleave
