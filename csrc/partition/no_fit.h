#pragma once

#include <functional>

#include "graph/placement.h"

namespace cleave {

/// Throws the error for a model that a strategy cannot place: the bytes needed and offered, the largest node, and
/// how much more memory would do. `fits` is the strategy, asked about larger devices.
[[noreturn]] void fail_to_fit(const TaskGraph& graph, const Devices& devices,
                              const std::function<bool(const Devices&)>& fits);

}  // namespace cleave
