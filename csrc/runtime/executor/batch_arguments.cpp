#include <ATen/ops/arange.h>

#include <algorithm>

#include "ir/values.h"
#include "runtime/executor/batches.h"

namespace cleave {
namespace {

/// With up to this many doubtful tensors, every subset is tried as the batch. With more, at most one is left out.
constexpr std::size_t kMostToCombine = 5;

bool works(const Inputs& inputs, const BatchMask& choice, const BatchFinder::Run& run) {
  // The trial needs a row count other than 1, which broadcasts against anything, and other than the batch's own.
  const std::int64_t rows = rows_of(inputs);
  const std::int64_t few = rows == 2 ? 3 : 2;
  try {
    const c10::IValue result = run(with_batch_replaced(inputs, choice, [&](const at::Tensor& tensor) {
      return tensor.index_select(0, at::arange(few, tensor.device()).remainder(rows));
    }));
    join_batches({result, result}, {few, few});
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace

std::vector<BatchMask> choices_among(const BatchMask& candidates) {
  std::vector<std::size_t> doubtful;  // The first candidate is part of the batch by definition.
  for (std::size_t i = std::ranges::find(candidates, true) - candidates.begin() + 1; i < candidates.size(); ++i) {
    if (candidates[i]) {
      doubtful.push_back(i);
    }
  }
  std::vector<BatchMask> choices{candidates};
  for (const std::size_t whole : doubtful) {
    const std::size_t count = doubtful.size() <= kMostToCombine ? choices.size() : 1;
    for (std::size_t i = 0; i < count; ++i) {
      BatchMask choice = choices[i];
      choice[whole] = false;
      choices.push_back(std::move(choice));
    }
  }
  return choices;
}

std::optional<BatchMask> BatchFinder::find(const Inputs& inputs, const Run& run) {
  BatchMask candidates = as_long_as_the_batch(inputs);
  if (rows_of(inputs) < 2 || std::ranges::count(candidates, true) < 2) {
    return candidates;
  }
  std::vector<std::int64_t> dims;
  for_each_tensor(c10::ivalue::Tuple::create(inputs), [&](const at::Tensor& tensor) { dims.push_back(tensor.dim()); });
  const std::pair form(candidates, dims);
  const std::scoped_lock lock(mutex_);
  if (const auto found = known_.find(form); found != known_.end()) {
    return found->second;
  }
  std::vector<BatchMask> working;
  for (BatchMask& choice : choices_among(candidates)) {
    if (works(inputs, choice, run)) {
      working.push_back(std::move(choice));
    }
  }
  if (working.empty()) {  // The request's own inputs may be at fault, so the failure is not cached.
    return std::nullopt;
  }
  return known_[form] = working.size() == 1 ? std::optional(working.front()) : std::nullopt;
}

}  // namespace cleave
