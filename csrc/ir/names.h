#pragma once

#include <string>
#include <unordered_map>

#include "ir/program.h"

namespace cleave {

using NodeNames = std::unordered_map<const jit::Node*, std::string>;

/// The prefix of the names of a method's nodes: "" for `forward`, and "encode:" for a method `encode`.
std::string name_prefix(const std::string& method);

/// Names each task by its module's path and its operator: "layer1/aten::relu", then "layer1/aten::relu#2".
NodeNames name_nodes(const Program& program);

/// The name of a node's result: the node's own name if it has one result, and "name[1]" and the like if several.
std::string name_of_result(const std::string& node, const jit::Value* result);

/// A valid argument name for a value: "layer1.0" gives `layer1_0_out`, or a longer name if that is taken.
std::string argument_name(const std::string& value, const std::vector<c10::Argument>& taken);

}  // namespace cleave
