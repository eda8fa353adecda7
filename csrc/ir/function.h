#pragma once

#include "ir/program.h"

namespace cleave {

/// Makes `graph` a function of `unit`. Its inputs keep their names, and its other values get names that LibTorch saves
/// in linear time.
jit::Function* define_function(jit::CompilationUnit& unit, const c10::QualifiedName& name,
                               const std::shared_ptr<jit::Graph>& graph, bool may_mangle = false);

}  // namespace cleave
