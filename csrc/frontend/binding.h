#pragma once

#include <cleave/inputs.h>
#include <torch/csrc/jit/api/module.h>

#include <string>
#include <vector>

namespace cleave {

/// Describes arguments for a message, without `self`: "(float32[1, 3, 224, 224])".
std::string describe_arguments(c10::ArrayRef<c10::IValue> arguments);

/// The example as the method's arguments: `self` first, defaults filled in, and containers typed as declared.
/// One dict stands for keywords, unless the first argument is a dict. Throws, with the signature, if it does not match.
Inputs bind_example(const torch::jit::Module& module, const std::string& method, const Inputs& example);

/// Where a caller with these arguments is: on the device of the first tensor, or else on the host.
c10::Device caller_device(const std::vector<Inputs>& examples);

}  // namespace cleave
