#pragma once

#include <cleave/device.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace cleave {

/// Measured costs of one model on one example. It can be saved, and given to a plan on another machine.
struct CLEAVE_API Profile {
  struct Device {
    std::string device;                   ///< As PyTorch writes it.
    std::map<std::string, double> times;  ///< Seconds, by node.
    bool operator==(const Device&) const = default;
  };

  std::string fingerprint;
  std::string inputs;  ///< The example's shapes and dtypes.
  std::vector<Device> devices;
  std::vector<Link> links;

  [[nodiscard]] std::string to_json() const;
  [[nodiscard]] static Profile from_json(std::string_view text);

  bool operator==(const Profile&) const = default;
};

}  // namespace cleave
