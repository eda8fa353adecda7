#pragma once

#include <unordered_set>

#include "transform/fuse/members.h"

namespace cleave {

/// Whether a value is a tensor of the module, or a constant one, that the method never writes to.
bool is_unwritten_weight(const MethodAnalysis& method, const jit::Value* value);

/// The nodes whose results can be computed once and used by every call: they depend only on weights, nothing writes to
/// them, and the caller never gets them. `is_allowed` can leave a node out, and with it all that depends on it.
std::unordered_set<const jit::Node*> nodes_on_weights(const MethodAnalysis& method,
                                                      c10::function_ref<bool(const jit::Node*)> is_allowed);

/// Makes those nodes kept members, unless their results are much larger than their inputs.
void mark_kept(const Analysis& analysis, const MethodAnalysis& method, const Model& sized, const Permits& permits,
               Members& members);

}  // namespace cleave
