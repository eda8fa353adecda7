#pragma once

#include "kernels/kernel.h"

namespace cleave {

/// Computes an expression in one pass over memory, with the shapes and strides that ATen would give its results.
/// The tensors are plain ones, on the host or the meta device. Nothing, and no change to them, where the original
/// operators have to run: for other dtypes, for outputs of unlike shapes, for no elements, and where they would raise.
std::optional<Tensors> run_elementwise(const Compiled& compiled, Arguments& arguments, const Machine& machine);

}  // namespace cleave
