#pragma once

#include <cleave/config.h>
#include <cleave/profile.h>

#include <vector>

#include "frontend/analysis.h"
#include "frontend/sizing.h"

/// Measurements on this machine.
namespace cleave {

/// For each device, the median time of each operator over several runs of the examples, with all its trips. The runs
/// are on the host, and other devices get copies of each operator's inputs. An operator that a device cannot run, or
/// that the examples never reach, has a negative time.
std::vector<IdVector<TaskId, Seconds>> time_operators(const Analysis& analysis, const std::vector<Inputs>& examples,
                                                      const std::vector<c10::Device>& devices);

/// Measures the latency and bandwidth of copies from one device to another. The link's `from` and `to` stay empty.
Link time_link(c10::Device from, c10::Device to);

/// Times each operator of the analysed methods on each of the config's devices, and the transfers between those.
Profile measure_profile(const Analysis& analysis, const std::vector<Inputs>& examples, const Config& config);

}  // namespace cleave
