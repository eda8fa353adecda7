#pragma once

#include <ATen/core/ivalue.h>

#include <array>
#include <optional>
#include <span>
#include <unordered_map>

#include "transform/pipeline/rows/proof.h"

/// What the parts of a proof share.
namespace cleave::rows {

/// A value in each of the two trials.
using Twin = std::array<c10::IValue, 2>;

/// Where a tensor has the batch. Element `i` along `dim` belongs to row `i / inner % rows`, so that after
/// `x.flatten(0, 1)` of [rows, 12, 64], `dim` is 0 and `inner` is 12.
struct BatchDim {
  std::int64_t dim = 0;
  std::int64_t inner = 1;
  bool is_row_number = false;  ///< Each element is the number of its row, as in `arange(rows)`.
};

/// The tensors of the first trial that have the batch.
class BatchDims {
 public:
  /// Null for a value that is no such tensor.
  [[nodiscard]] const BatchDim* find(const c10::IValue& value) const {
    const auto found = value.isTensor() ? all_.find(value.unsafeToTensorImpl()) : all_.end();
    return found == all_.end() ? nullptr : &found->second.second;
  }
  void set(const at::Tensor& tensor, BatchDim place) { all_[tensor.unsafeGetTensorImpl()] = {tensor, place}; }

 private:
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, BatchDim>> all_;
};

/// One node's values in both trials.
struct Call {
  jit::Node* node;
  std::span<const Twin> inputs;
  std::span<const Twin> outputs;
};

/// Whether a value is, or holds, a number that differs between the trials. A traced model has its numbers in tensors.
bool counts_rows(const Twin& value);

/// Whether a node on such numbers only passes them on, or computes what is `a * rows + b` for every number of rows.
/// Only then do two trials stand for all.
bool is_linear_in_rows(const Call& call);

/// What a comparison of two such numbers gives for each number of rows. Null for any other node.
RowTest as_comparison(const Call& call);

/// Notes where an operator's results have the batch. Returns false unless it keeps the rows apart.
bool carry_rows(const Call& call, BatchDims& dims);

}  // namespace cleave::rows
