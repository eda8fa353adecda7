#pragma once

#include "ir/program.h"

namespace cleave {

/// Returns a module for saving, with the same weights and state, in which submodules whose classes would be saved as
/// the same code share one class. Tracing makes a class for each submodule, and many classes are slow to save.
///
/// Returns `module` itself if some code could tell the difference: where a module is behind an interface, in a
/// container, or passed on as a value, as it is to a hook.
jit::Module share_classes(const jit::Module& module);

}  // namespace cleave
