#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/program.h"

namespace cleave {

/// The values known from constants and a module's scalar attributes, such as `training`, whatever the inputs are.
///
/// A user may change those attributes later, so they may guide the plan but never what the split module computes.
struct KnownConstants {
  std::unordered_map<const jit::Value*, c10::IValue> values;
  std::unordered_set<const jit::Block*> dormant;  ///< Branches that no input takes, and the blocks inside them.
};

KnownConstants propagate_constants(const Program& program);

/// Whether a node draws random numbers, given the known constants. Dropout in evaluation mode does not.
bool draws_randomly(const jit::Node* node, const KnownConstants& constants);

/// Whether a norm may update its running statistics, given the known constants.
bool updates_statistics(const jit::Node* node, const KnownConstants& constants);

}  // namespace cleave
