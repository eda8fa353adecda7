#include <algorithm>

#include "frontend/machine.h"
#include "graph/placement.h"
#include "plan/resolve.h"
#include "support/fail.h"
#include "transform/split/rewrite.h"

namespace cleave {

Layout layout_of(const Plan& plan, const Analysis& analysis, bool needs_devices) {
  const Devices devices = devices_of(plan);
  Layout layout;
  layout.stages = stages_of(plan, analysis.graph, devices);
  layout.placement = placement_of(analysis.graph, layout.stages);
  verify(analysis.graph, devices, layout.placement, layout.stages, {});
  for (const DeviceId id : devices.ids()) {
    layout.devices.add(to_torch_device(devices[id].device));
    if (needs_devices && std::ranges::count(layout.stages, id, &Stage::device) > 0 && !is_present(layout.devices[id])) {
      fail(
          "the plan uses {}, which this machine lacks\n  save the split for another machine: cleave split, or save "
          "with the plan",
          devices[id].device);
    }
  }
  return layout;
}

}  // namespace cleave
