#pragma once

#include <memory>
#include <span>

#include "kernels/kernel.h"

namespace cleave {

/// Tells apart the values that are derived from one weight: who made one, and in which of its forms.
struct DerivedKey {
  const void* maker;
  std::int64_t form = 0;
  bool operator==(const DerivedKey&) const = default;
};

/// Returns what `make` computes from `weights`, such as a packed matrix. It runs `make` again only after one of the
/// weights has changed. The result lives as long as the first weight.
///
/// Returns null if writes to a weight cannot be detected, as in a mapped file or in memory that NumPy shares, and for
/// as long as the weights change between each call and the next. Thread-safe.
std::shared_ptr<const Tensors> derived_from(std::span<const at::Tensor> weights, DerivedKey key,
                                            c10::function_ref<Tensors()> make);

/// A tensor that shares a weight's storage may be a DLPack capsule's, so `derived_from` then returns null.
/// This exempts one, such as the parameter of an eager model, for as long as it lives.
void trust_as_a_weight(const at::Tensor& tensor);

}  // namespace cleave
