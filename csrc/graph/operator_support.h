#pragma once

#include <cleave/device.h>

#include <string>
#include <vector>

namespace cleave {

/// Whether an operator matches a name, an overload or a glob. A pattern without a namespace is one of `aten`.
bool op_matches(const std::string& pattern, const std::string& op, const std::string& overload);
bool op_matches_any(const std::vector<std::string>& patterns, const std::string& op, const std::string& overload);

/// The key of `device` that rules a node out, such as "unsupported_ops", or empty if the device supports it.
std::string_view objection(const Device& device, const NodeInfo& node);

}  // namespace cleave
