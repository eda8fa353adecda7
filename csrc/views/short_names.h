#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cleave {

/// A module's or a node's name, and then ever shorter forms of it. Each leaves out whole parts of the path, with ".."
/// in their place. The parts that tell a layer from those like it go last, and its numbers last of all.
///
///   encoder.layer.3.output.dense/aten::linear
///   encoder.layer.3.output.dense/linear
///   encoder..3.output.dense/linear
///   encoder..3..dense/linear
///   ..3..dense/linear
///   ..3../linear
///   ../linear
std::vector<std::string> shorter_forms(std::string_view name);

}  // namespace cleave
