#pragma once

#include <torch/csrc/jit/ir/ir.h>

/// These functions emit TorchScript nodes at the graph's insertion point, and handle values of any type.
namespace cleave {

/// `value` with every tensor in it replaced. Lists, tuples and dicts are rebuilt; an object is changed in place.
torch::jit::Value* emit_map(torch::jit::Value* value,
                            const std::function<torch::jit::Value*(torch::jit::Value*)>& replace);

/// `value` with every tensor in it on `device`.
torch::jit::Value* emit_move(torch::jit::Value* value, torch::jit::Value* device);

/// Like `emit_move`, but TorchScript's optimiser cannot merge it with an earlier move. It would merge them even across
/// a change of the grad mode, or across a write through an alias that a loop carries.
torch::jit::Value* emit_fresh_move(torch::jit::Value* value, torch::jit::Value* device);

/// A deep copy of `value`, which later writes to the original do not change. Objects of C++ classes are shared.
torch::jit::Value* emit_copy(torch::jit::Value* value);

/// Raises an exception with this message if `condition` holds.
void emit_raise_if(torch::jit::Value* condition, const std::string& message);

/// A use of a tensor, a list or a dict that does nothing, and that dead-code elimination cannot remove.
void emit_keep_alive(torch::jit::Value* value);

/// The first tensor in `values` when the code runs, or `fallback()` if they hold none.
torch::jit::Value* emit_first_tensor(c10::ArrayRef<torch::jit::Value*> values,
                                     const std::function<torch::jit::Value*()>& fallback);

/// Packs values into a function's single result: None for no values, the value itself for one, a tuple for several.
torch::jit::Value* emit_pack(torch::jit::Graph& graph, c10::ArrayRef<torch::jit::Value*> values);
std::vector<torch::jit::Value*> emit_unpack(torch::jit::Value* packed, std::size_t count);

torch::jit::Value* emit_device_of(torch::jit::Value* tensor);

}  // namespace cleave
