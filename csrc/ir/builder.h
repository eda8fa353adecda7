#pragma once

#include <torch/csrc/jit/ir/ir.h>

/// Code for values of any type, emitted at the graph's insertion point.
namespace cleave {

/// `value` with every tensor in it replaced. Lists, tuples and dicts are rebuilt; an object is changed in place.
torch::jit::Value* emit_map(torch::jit::Value* value,
                            const std::function<torch::jit::Value*(torch::jit::Value*)>& replace);

/// `value` with every tensor in it on `device`.
torch::jit::Value* emit_move(torch::jit::Value* value, torch::jit::Value* device);

/// The same, as a move that the executor cannot merge with an earlier one. It would do so across a change of the
/// gradient mode, and across a write through an alias that a loop carries.
torch::jit::Value* emit_fresh_move(torch::jit::Value* value, torch::jit::Value* device);

/// A copy of `value` in depth, which no later write to it changes. Objects of classes written in C++ are shared.
torch::jit::Value* emit_copy(torch::jit::Value* value);

/// Raises an exception with this message if `condition` holds.
void emit_raise_if(torch::jit::Value* condition, const std::string& message);

/// A use of a tensor, a list or a dict that does nothing, and that dead-code elimination cannot remove.
void emit_keep_alive(torch::jit::Value* value);

/// The first tensor in `values` when the code runs, or `fallback()` if they hold none.
torch::jit::Value* emit_first_tensor(c10::ArrayRef<torch::jit::Value*> values,
                                     const std::function<torch::jit::Value*()>& fallback);

/// One value for a function to return: None for no values, and a tuple for several.
torch::jit::Value* emit_pack(torch::jit::Graph& graph, c10::ArrayRef<torch::jit::Value*> values);
std::vector<torch::jit::Value*> emit_unpack(torch::jit::Value* packed, std::size_t count);

/// `tensor.device`.
torch::jit::Value* emit_device_of(torch::jit::Value* tensor);

}  // namespace cleave
