#pragma once

#include "partition/fx/fx.h"

namespace cleave {

/// Gives each stage a device, and several may share one. The largest stage goes first, to the device with the least
/// room that takes it, or else to the overflow. Returns the bytes that overflow, or nothing if a stage finds no device.
std::optional<Bytes> map_to_devices(const FxJob& job, Solution& solution);

}  // namespace cleave
