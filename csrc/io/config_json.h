#pragma once

#include <cleave/config.h>

#include <filesystem>
#include <string_view>

namespace cleave {

/// Reads a config. Files that it names are relative to `folder`.
Config parse_config(std::string_view text, const std::filesystem::path& folder = {});

Config read_config(const std::filesystem::path& path);

}  // namespace cleave
