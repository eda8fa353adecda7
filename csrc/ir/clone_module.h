#pragma once

#include <unordered_set>

#include "ir/program.h"
#include "ir/values.h"

namespace cleave {

/// A unit for the classes and functions of a module that is made from `module`. Nothing is added to the original's,
/// which in Python is shared by the whole process.
std::shared_ptr<jit::CompilationUnit> unit_beside(const jit::Module& module);

/// A copy of a module whose root has a class of its own, without methods so far. Submodules keep their classes.
jit::Module clone_module_type(const jit::Module& module, DeepCopy& copy);

/// Gives the shell `graph` as its version of one of the original's methods or hooks.
void add_function(jit::Module& clone, const jit::Module& module, const jit::Function& original,
                  const std::shared_ptr<jit::Graph>& graph);

/// The root's methods and hooks.
std::vector<jit::Function*> functions_of(const jit::Module& module);

/// Declares the original's properties, once the shell has all its methods.
void add_properties(jit::Module& clone, const jit::Module& module);

/// The names of the attributes that some method of the module or of a submodule assigns to.
std::unordered_set<std::string> rebound_attributes(const jit::Module& module);

}  // namespace cleave
