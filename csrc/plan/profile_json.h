#pragma once

#include <cleave/profile.h>

#include <filesystem>

#include "support/json.h"

namespace cleave {

Link read_link(const JsonView& json);
Json json_of(const Link& link);
Profile read_profile(const JsonView& json);
Profile read_profile_file(const std::filesystem::path& path);

/// Turns "(float32[2], [7, 8])" into "(float32[2], [...])". A list of tokens is the user's data, so a new profile
/// leaves it out; a stored one may have it.
std::string without_lists_of_numbers(std::string text);

}  // namespace cleave
