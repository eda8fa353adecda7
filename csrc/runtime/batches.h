#pragma once

#include <cleave/inputs.h>

namespace cleave {

/// A request's arguments, cut along the first dimension.
struct Batches {
  std::vector<Inputs> inputs;
  std::vector<std::int64_t> rows;
};

/// Up to `count` parts. The first tensor gives the number of rows, and tensors with another number go to each whole.
Batches cut_batch(const Inputs& inputs, std::int64_t count);

/// Throws unless each tensor of a result has its part's rows, and all else is equal.
c10::IValue join_batches(const std::vector<c10::IValue>& results, const std::vector<std::int64_t>& rows);

}  // namespace cleave
