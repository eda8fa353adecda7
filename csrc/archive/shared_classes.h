#pragma once

#include "ir/program.h"

namespace cleave {

/// A module for saving, with the same weights and state, whose submodules have one class wherever their classes would
/// be saved as the same code. A trace has a class for each module.
///
/// It is `module` itself if some code could tell the difference: where a module is behind an interface, in a
/// container, or passed on as a value, as it is to a hook.
jit::Module share_classes(const jit::Module& module);

}  // namespace cleave
