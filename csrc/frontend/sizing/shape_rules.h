#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <stdexcept>

namespace cleave {

/// Thrown when a result cannot be sized from shapes alone, and needs the example's real data.
struct NeedsData : std::runtime_error {
  NeedsData() : std::runtime_error("the result depends on data") {}
};

/// Replaces a kernel's arguments, which hold meta tensors, with its results: by a shape rule where LibTorch has no
/// usable meta kernel, else by the meta kernel, else by running this one kernel on blank tensors.
///
/// To add a rule, write a function over the arguments in shape_rules.cpp, and list it in `find_rule`.
void infer_results(const c10::OperatorHandle& op, torch::jit::Stack& stack);

bool has_shape_rule(const c10::OperatorHandle& op);

}  // namespace cleave
