#pragma once

#include <cleave/config.h>
#include <cleave/plan.h>

#include <set>

#include "analysis/analysis.h"

namespace cleave {

/// The tensors that an operator took and made.
using Signature = std::pair<std::vector<TensorInfo>, std::vector<TensorInfo>>;

struct SizedGraph {
  TaskGraph graph;
  Plan::Sizing sizing;
  IdVector<TaskId, std::set<Signature>> signatures;
};

/// Sizes every value of each method from its example, which starts with `self`. It works on shapes alone where it
/// can, with upper bounds for sizes that depend on data, and otherwise runs the example on the host.
/// Throws if the method itself fails on its example.
SizedGraph size_values(const Analysis& analysis, const std::vector<Inputs>& examples);

/// The same graph for each other set of examples. What its operators take and make is added to `sized`.
std::vector<TaskGraph> size_others(const Analysis& analysis, const std::vector<std::vector<Inputs>>& others,
                                   SizedGraph& sized);

/// "(float32[1, 3, 224, 224])", without `self`.
std::string describe_arguments(c10::ArrayRef<c10::IValue> arguments);

/// The example as the method's arguments: `self` first, defaults filled in, and containers typed as declared.
/// Throws, with the signature, if it does not match.
Inputs bind_example(const jit::Module& module, const std::string& method, const Inputs& example);

/// Where a caller with these arguments is: on the device of the first tensor, or else on the host.
c10::Device caller_device(const std::vector<Inputs>& examples);

}  // namespace cleave
