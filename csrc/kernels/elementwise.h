#pragma once

#include "kernels/kernel.h"

namespace cleave {

using Constants = c10::SmallVector<double, 16>;

/// The values of the code's constants. Nullopt for a NaN or an out-of-range number, which operators treat differently.
std::optional<Constants> constants_of(const Expression& expression, const Code& code, const Arguments& arguments);

/// Computes an expression in one pass over memory, with the shapes and strides that ATen would give its results. The
/// tensors must be plain, and on the host or the meta device. Returns nullopt, with the arguments unchanged, if the
/// original operators must run: for other dtypes, outputs of different shapes, empty tensors, or where they raise.
std::optional<Tensors> run_elementwise(const Compiled& compiled, Arguments& arguments, const Machine& machine);

}  // namespace cleave
