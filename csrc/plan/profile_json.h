#pragma once

#include <cleave/profile.h>

#include <filesystem>

#include "support/json.h"

namespace cleave {

Link read_link(const JsonView& json);
Json json_of(const Link& link);
Profile read_profile(const JsonView& json);
Profile read_profile_file(const std::filesystem::path& path);

}  // namespace cleave
