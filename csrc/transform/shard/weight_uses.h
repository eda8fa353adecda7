#pragma once

#include "frontend/analysis.h"
#include "shard/rule.h"

namespace cleave::shard {

/// An operator that takes a weight, or something made of weights alone, and the factor that a cut of it falls on.
struct WeightLink {
  jit::Node* node;
  Rule rule;
  std::size_t operand;
  int factor;

  [[nodiscard]] const Factor& cut() const { return rule.factors[factor]; }
};

/// All that one method does with a weight, if that is cut along one dimension.
struct WeightUses {
  /// The way to each reader. For `x @ w.t()` it has the `t`, and then the `matmul`.
  std::vector<std::vector<WeightLink>> readers;
  std::vector<jit::Node*> queries;  ///< Of its sizes, its dtype or its device.
  std::vector<jit::Use> passed_on;  ///< As a branch's result.
  /// The first node that no rule lets work on shards. The rest is then incomplete.
  const jit::Node* obstacle = nullptr;

  [[nodiscard]] bool splits_a_sum() const;
};

WeightUses find_uses(const MethodAnalysis& method, const at::Tensor& weight, std::int64_t dim);

/// Whether two tensors are the same elements of the same storage.
bool is_same_view(const at::Tensor& a, const at::Tensor& b);

/// Whether a value holds any tensor on the weight's storage.
bool holds_storage_of(const c10::IValue& value, const at::Tensor& weight);

}  // namespace cleave::shard
