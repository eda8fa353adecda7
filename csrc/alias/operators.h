#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include "ir/node_kinds.h"

/// What Cleave knows about operators beyond their schemas.
namespace cleave {

/// Whether the result depends on a tensor's strides or storage, which a copy does not keep.
bool depends_on_layout(const torch::jit::Node* node);

/// `a is b`, other than a test for None, and `a.grad`: a copy would give another answer.
bool asks_for_identity(const torch::jit::Node* node);

/// Whether the node turns autograd on or off.
bool switches_grad_mode(const torch::jit::Node* node);

/// Whether a result may have elements that share their memory. A copy of it then has quite other strides.
bool makes_overlapping_view(const torch::jit::Node* node);

/// Whether a result may share storage with the given input, though the schema does not say so.
bool secretly_aliases(const torch::jit::Node* node, std::size_t input);

/// Whether the node may write to the given input, though the schema does not say so.
bool secretly_writes(const torch::jit::Node* node, std::size_t input);

/// Whether a node exchanges data with other processes.
bool communicates(const torch::jit::Node* node);

/// A custom operator that declares nothing about what it writes or aliases.
bool is_undeclared(const torch::jit::Node* node);

/// Arithmetic that tracing applies to sizes, as tensors without dimensions.
bool is_scalar_arithmetic(const torch::jit::Node* node);

/// Whether every device's kernel takes this input as a host tensor without dimensions.
bool takes_host_scalar(const torch::jit::Node* node, std::size_t input);

/// Whether this input must be on the host, wherever the other inputs are.
bool takes_host_tensor(const torch::jit::Node* node, std::size_t input);

/// Whether this result is on the host, wherever the inputs are.
bool makes_host_tensor(const torch::jit::Node* node, std::size_t output);

/// Whether the node runs only on the host: it is quantized, sparse, or uses a class written in C++.
bool runs_on_host_only(const torch::jit::Node* node);

/// Whether a host-only node's results are ordinary tensors, which other devices can take from there.
bool returns_plain_tensors(const torch::jit::Node* node);

/// Whether all of the node's results are on the device that it ran on.
bool returns_on_its_device(const torch::jit::Node* node);

}  // namespace cleave
