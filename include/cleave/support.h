#pragma once

#include <cleave/error.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace torch::jit {
struct Node;
}  // namespace torch::jit

namespace cleave {

struct TensorInfo {
  std::string dtype;  ///< As PyTorch names it: "float32", "int64".
  std::vector<std::int64_t> sizes;
  std::int64_t bytes = 0;
  auto operator<=>(const TensorInfo&) const = default;
};

/// An operator of the model, with the tensors that it took and made for the example. One in a loop is described once
/// for each set of shapes. One that could not be sized, in a branch that the example did not take, has no tensors.
struct NodeInfo {
  std::string name;      ///< As in the plan: "layer1.0.conv1/aten::conv2d".
  std::string op;        ///< "aten::add".
  std::string overload;  ///< "Tensor", or "default".
  std::string module;    ///< "layer1.0.conv1". Empty for the root, and in a frozen model.
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  const torch::jit::Node* node = nullptr;  ///< Valid only while a predicate runs.
};

/// Says whether a device can run a node.
using Predicate = std::function<bool(const NodeInfo&)>;

CLEAVE_API Predicate all_of(std::vector<Predicate> predicates);
CLEAVE_API Predicate any_of(std::vector<Predicate> predicates);
CLEAVE_API Predicate negate(Predicate predicate);

/// True for an operator that matches a name ("aten::add"), an overload ("aten::add.Tensor") or a glob ("aten::fft_*").
CLEAVE_API Predicate op_is(std::string pattern);

}  // namespace cleave
