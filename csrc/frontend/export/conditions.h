#pragma once

#include "export/arguments.h"

namespace cleave::exported {

/// An exported graph is right only for inputs like its example, and the conditions for that are stored beside the
/// graph. Emits code that raises for an input outside them: dtypes, ranks, fixed sizes, ranges, sizes that must be
/// equal or depend on each other, constant arguments, and the guards that the model's own branches left.
void emit_conditions(const JsonView& program, const Arguments& arguments, const Bindings& bindings);

}  // namespace cleave::exported
