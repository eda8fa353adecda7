#pragma once

#include <cleave/plan.h>

#include <vector>

#include "frontend/analysis.h"
#include "graph/placement.h"

namespace cleave {

/// A plan in terms of an analysis: what the rewriter reads.
struct Layout {
  Placement placement;
  std::vector<Stage> stages;
  IdVector<DeviceId, c10::Device> devices;
};

/// Resolves a plan's names, and verifies it. With `needs_devices`, its devices must be present.
Layout layout_of(const Plan& plan, const Analysis& analysis, bool needs_devices);

}  // namespace cleave
