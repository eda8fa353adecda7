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
/// weights has changed. The result lives as long as the first weight. If there is one weight, and the result is empty
/// or has only views of it, no write can outdate the result, and later calls do not look for one.
///
/// Returns null off the host, and for as long as the weights change between each call and the next. Thread-safe.
std::shared_ptr<const Tensors> derived_from(std::span<const at::Tensor> weights, DerivedKey key,
                                            c10::function_ref<Tensors()> make);

}  // namespace cleave
