#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace cleave {

/// Like `emit_move`, but tensors of `value` that share a storage also share one on `device`. The code is plain
/// TorchScript, so the split still loads without Cleave.
torch::jit::Value* emit_move_keeping_views(torch::jit::Value* value, torch::jit::Value* device);

}  // namespace cleave
