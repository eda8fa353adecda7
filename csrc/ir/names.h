#pragma once

#include <string>
#include <unordered_map>

#include "ir/program.h"

namespace cleave {

using NodeNames = std::unordered_map<const jit::Node*, std::string>;

/// What the names of a method's nodes start with.
std::string name_prefix(const std::string& method);

/// Names each task by its module's path and its operator, with a number from the second on.
NodeNames name_nodes(const Program& program);

/// A node's only result has the node's name, and one of several has its place in brackets as well.
std::string name_of_result(const std::string& node, const jit::Value* result);

/// For a value that becomes an argument: "layer1.0" gives `layer1_0_out`, or a longer name if that is taken.
std::string argument_name(const std::string& value, const std::vector<c10::Argument>& taken);

}  // namespace cleave
