#pragma once

#include <string_view>

#include "core/placement.h"

namespace cleave {

using Strategy = Placement (*)(const TaskGraph& graph, const Devices& devices);

/// The strategy that a config names. Throws, with the names that exist, for any other.
Strategy find_strategy(std::string_view name);

/// `auto`: fills the devices in program order up to their memory, and cuts where little has to move.
/// The overflow device gets only what the others cannot hold.
Placement place_by_filling(const TaskGraph& graph, const Devices& devices);

/// `single`: everything on the first device that holds it all.
Placement place_on_single(const TaskGraph& graph, const Devices& devices);

/// The whole program, in its own order, on one device, whether or not it fits.
Placement all_on(const TaskGraph& graph, const Devices& devices, DeviceId device);

}  // namespace cleave
