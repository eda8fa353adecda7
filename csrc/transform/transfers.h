#pragma once

#include <functional>

#include "analysis/analysis.h"
#include "core/placement.h"

namespace cleave {

/// How a method's code learns where things are. A device is known by a tensor on it, its anchor, never by name.
struct Sites {
  /// The anchor of a device. It is defined at the top of the graph, and is the same value each time.
  std::function<jit::Value*(DeviceId)> anchor;
  /// A tensor on the caller's device.
  jit::Value* caller = nullptr;
  /// The attributes that are sure to be on a device.
  std::unordered_map<const jit::Value*, DeviceId> weights;
};

/// Makes each operator of a method run on its device, by moving its inputs there and replacing its device arguments,
/// and moves the results to the caller. A value is sent to a device once, unless it is written to in between.
///
/// An operator that needs a tensor's own storage runs wherever that tensor is. So any labels give the original's
/// results; the planner's constraints only make that place the planned one.
void insert_transfers(const Analysis& analysis, const MethodAnalysis& method, const Labels& labels, const Sites& sites);

}  // namespace cleave
