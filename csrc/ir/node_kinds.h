#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <string_view>

/// What kind of work a node does. alias/operators.h has what it does to memory.
namespace cleave {

/// The operator's name without `aten::` or `prim::`. Other namespaces stay, so custom operators match no table.
std::string_view short_name(const torch::jit::Node* node);

/// Whether a node is `x.stride()`, `x.is_contiguous()` or the like.
bool asks_for_layout(const torch::jit::Node* node);

/// Whether a node takes or makes tensor data, as opposed to asking about a tensor or keeping it in a container.
bool computes_on_tensors(const torch::jit::Node* node);

/// Whether a node is `x.device`, `x.is_cuda` or the like.
bool asks_for_device(const torch::jit::Node* node);

/// Whether a node is `autograd.grad` or `backward`.
bool takes_gradient(const torch::jit::Node* node);

/// Whether the node's results are new tensors over its input's storage, and never the input itself.
bool always_makes_a_view(const torch::jit::Node* node);

/// Whether this qualified name is `cleave::fused` or `cleave::fused_many`, which run a group of fused operators.
bool is_fused(std::string_view op);

}  // namespace cleave
