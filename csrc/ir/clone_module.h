#pragma once

#include <unordered_set>

#include "ir/program.h"
#include "ir/values.h"

namespace cleave {

/// A new compilation unit for the classes and functions of a module derived from `module`. This avoids adding to the
/// original's unit, which in Python is shared by the whole process.
std::shared_ptr<jit::CompilationUnit> unit_beside(const jit::Module& module);

/// A copy of a module whose root has a class of its own, without methods so far. Submodules keep their classes.
jit::Module clone_module_type(const jit::Module& module, DeepCopy& copy);

/// Adds `graph` to the cloned module as its version of `original`, a method or hook of `module`.
void add_function(jit::Module& clone, const jit::Module& module, const jit::Function& original,
                  const std::shared_ptr<jit::Graph>& graph);

/// The methods and hooks of the module itself, without those of its submodules.
std::vector<jit::Function*> functions_of(const jit::Module& module);

/// Declares the properties of `module` on the cloned module. Call it once the clone has all its methods.
void add_properties(jit::Module& clone, const jit::Module& module);

/// The names of the attributes that some method of the module or of a submodule assigns to.
std::unordered_set<std::string> rebound_attributes(const jit::Module& module);

}  // namespace cleave
