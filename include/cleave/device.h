#pragma once

#include <cleave/error.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace cleave {

/// A device that a plan may use.
struct Device {
  std::string device;                    ///< As PyTorch writes it: "cpu", "cuda:0", "sim:1".
  std::string name{};                    ///< What the plan calls it. Empty: the same as `device`.
  std::optional<std::int64_t> memory{};  ///< Bytes. Absent: what the device reports, or no limit.
  std::int64_t reserve = 0;              ///< Bytes of `memory` that the plan leaves free.
};

/// A device with all the memory that it reports.
CLEAVE_API Device device(std::string device);
/// A device with a limit such as "8GiB" or "512 MB".
CLEAVE_API Device device(std::string device, std::string_view memory);
/// A device with a limit in bytes.
CLEAVE_API Device device(std::string device, std::int64_t memory);

}  // namespace cleave
