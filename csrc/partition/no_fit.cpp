#include "partition/no_fit.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text.h"
#include "cost/memory.h"
#include "partition/strategy.h"

namespace cleave {
namespace {

/// The least growth of every device with which the model fits, given that `enough` does.
Bytes shortfall(const Devices& devices, const std::function<bool(const Devices&)>& fits, Bytes enough) {
  for (Bytes too_little = 0; enough - too_little > 1;) {
    const Bytes middle = too_little + (enough - too_little) / 2;
    (fits(devices.enlarged(middle)) ? enough : too_little) = middle;
  }
  return enough;
}

}  // namespace

void fail_to_fit(const TaskGraph& graph, const Devices& devices, const std::function<bool(const Devices&)>& fits) {
  DeviceId largest{};
  Bytes offered = 0;
  for (const DeviceId id : devices.offered()) {
    largest = devices.capacity(id) > devices.capacity(largest) ? id : largest;
    offered += std::min(devices.capacity(id), kUnlimited - offered);
  }
  const MemoryUses whole = footprint(graph, devices, all_on(graph, devices, largest)).memory;
  const DeviceId caller = devices.caller();
  const Bytes extra = shortfall(devices, fits, whole[largest].peak + whole[caller].peak);
  const std::string growth = fmt::format("give each device {} more ({} bytes)", format_bytes(extra), extra);
  if (offered == kUnlimited) {
    fail("{} has {}, too little for the inputs, the results and the nodes that must run beside them\n  {}",
         devices[caller].name, format_bytes(devices.capacity(caller)), growth);
  }

  const IdVector<TaskId, Need> needs = needs_alone(graph);
  const TaskId task = std::ranges::max(
      graph.top_level, {}, [&](TaskId id) { return graph.tasks[id].kind == TaskKind::kGlue ? -1 : needs[id].total(); });
  const Need& need = needs[task];
  const std::string model = fmt::format("the model needs {}, and the devices offer {} in all",
                                        format_bytes(whole[largest].peak), format_bytes(offered));
  const std::string node = fmt::format("{} needs {}", graph.tasks[task].name, format_bytes(need.total()));
  const std::string parts =
      fmt::format("weights {}, inputs {}, outputs {}, workspace {}", format_bytes(need.weights),
                  format_bytes(need.inputs), format_bytes(need.outputs), format_bytes(need.workspace));
  const std::string remedy = fmt::format("{}, or add the host with --device cpu", growth);
  if (need.total() > devices.capacity(largest)) {
    fail("one node does not fit: {}, and the largest device, {}, has {}\n  {}\n  {}\n  {}", node, devices[largest].name,
         format_bytes(devices.capacity(largest)), parts, model, remedy);
  }
  fail("no placement fits: {}\n  the largest node, {}: {}\n  {}", model, node, parts, remedy);
}

}  // namespace cleave
