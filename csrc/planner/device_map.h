#pragma once

#include <map>

#include "graph/devices.h"
#include "graph/model.h"

namespace cleave {

/// A map's entry for the path itself, or else for the nearest module around it. Null if there is none.
const std::pair<const std::string, std::string>* entry_for(const std::map<std::string, std::string>& map,
                                                           std::string path);

/// Confines each operator to the device that accelerate's map gives its weights, or else its module. It yields to all
/// that the graph already demands, and operators without an entry stay free. Throws for a path that the model lacks.
void follow_device_map(const Devices& devices, const std::map<std::string, std::string>& map, Model& model);

}  // namespace cleave
