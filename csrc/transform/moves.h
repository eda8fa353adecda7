#pragma once

#include <torch/csrc/jit/ir/ir.h>

/// Code for values of any type, emitted at the graph's insertion point.
namespace cleave {

/// `value` with every tensor in it on `device`. Lists, tuples and dicts are rebuilt; an object is changed in place.
torch::jit::Value* emit_move(torch::jit::Value* value, torch::jit::Value* device);

/// The same for a tensor that is written to. The executor misses aliases that a loop carries, and would merge two
/// plain moves of it across such a write.
torch::jit::Value* emit_fresh_move(torch::jit::Value* value, torch::jit::Value* device);

/// A use of a tensor, a list or a dict that does nothing, and that dead-code elimination cannot remove.
void emit_keep_alive(torch::jit::Value* value);

/// The first tensor in `values` when the code runs, or `fallback()` if they hold none.
torch::jit::Value* emit_first_tensor(c10::ArrayRef<torch::jit::Value*> values,
                                     const std::function<torch::jit::Value*()>& fallback);

/// `tensor.device`.
torch::jit::Value* emit_device_of(torch::jit::Value* tensor);

}  // namespace cleave
