#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace cleave {

/// The kind of the nodes that `emit_cached_weight` makes.
c10::Symbol cached_weight_kind();

/// Emits a node that gives `weights` with each tensor replaced by a lasting copy on `device`. A storage has one copy
/// on a device, however many nodes ask for it, and that goes when the last of those nodes does.
torch::jit::Value* emit_cached_weight(torch::jit::Value* weights, c10::Device device);

}  // namespace cleave
