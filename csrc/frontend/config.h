#pragma once

#include <cleave/config.h>

#include <filesystem>
#include <string_view>

#include "graph/devices.h"
#include "graph/options.h"
#include "graph/task_graph.h"

/// Reading a config, and the checks on it that need LibTorch.
namespace cleave {

/// Reads a config. Files that it names are relative to `folder`.
Config parse_config(std::string_view text, const std::filesystem::path& folder = {});

Config read_config(const std::filesystem::path& path);

/// Reads a `device_map` as accelerate's users dump it, or an object with that key and perhaps `max_memory`.
void read_accelerate_file(const std::filesystem::path& path, Config& config);

/// Throws, with the nearest names, for an operator or a dtype in a config that neither the model nor LibTorch has.
void check_names(const TaskGraph& graph, const PlanOptions& config);

}  // namespace cleave
