#pragma once

#include <cleave/device.h>

#include <string_view>
#include <vector>

namespace cleave {

/// "0-3,8".
std::vector<std::int64_t> parse_cores(std::string_view text);

/// DEVICE[CORES]@RANK=SIZE, with all but the device optional: "cuda:0=8GiB", "cpu[0-3]", "cuda:0@1".
Device parse_device(std::string_view text);

}  // namespace cleave
