#pragma once

#include "graph/model.h"
#include "graph/placement.h"

namespace cleave {

/// Chooses the tensors that are sent as soon as they are made.
///
/// A copy between two GPUs joins the queue of its source. Had it been started only when its reader needs it, it would
/// wait for all that the source was given in between, and the two devices could not work at once:
///
///   gpu0   a = f(x)   b = g(a)   copy a
///   gpu1                                  c = h(a)
///
/// An early copy takes room for longer. So a device that lacks that room gets its tensors when it needs them.
std::set<EarlySend> choose_early_sends(const Model& model, const Devices& devices, Placement placement);

}  // namespace cleave
