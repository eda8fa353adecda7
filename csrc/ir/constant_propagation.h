#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/program.h"

namespace cleave {

/// What follows from a module's scalar attributes, such as `training`, whatever the inputs are.
///
/// A user may change those later, so this guides the plan and never the meaning of the split module.
struct KnownConstants {
  std::unordered_map<const jit::Value*, c10::IValue> values;
  std::unordered_set<const jit::Block*> dormant;  ///< Branches that no input takes, and the blocks inside them.
};

KnownConstants propagate_constants(const Program& program);

/// Whether a node draws random numbers under these settings. Dropout in evaluation mode does not.
bool draws_randomly(const jit::Node* node, const KnownConstants& constants);

/// Whether a norm updates its running statistics under these settings.
bool updates_statistics(const jit::Node* node, const KnownConstants& constants);

}  // namespace cleave
