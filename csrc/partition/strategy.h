#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/placement.h"

namespace cleave {

/// The keys of a config that steer a strategy.
struct StrategyOptions {
  bool allows_single_node_partition = false;
  std::vector<std::string> non_compute_ops{};
  std::vector<std::string> allowed_single_node_partition_ops{};
  bool remove_bookend_non_compute_ops = false;
  std::int64_t min_block_size = 1;
};

using Strategy = Placement (*)(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options);

/// The strategy that a config names. Throws, with the names that exist, for any other.
Strategy find_strategy(std::string_view name);

/// `auto`: fills the devices in program order up to their memory, and cuts where little has to move.
/// The overflow device gets only what the others cannot hold.
Placement place_by_filling(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options = {});

/// `single`: everything on the first device that holds it all.
Placement place_on_single(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options = {});

/// `capability`: each device in turn takes what it supports, in the fewest stages, as far as it has room.
Placement place_by_capability(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options);

/// The whole program, in its own order, on one device as far as that is allowed, whether or not it fits.
Placement all_on(const TaskGraph& graph, const Devices& devices, DeviceId device);

}  // namespace cleave
