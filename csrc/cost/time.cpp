#include "cost/time.h"

#include <algorithm>

namespace cleave {
namespace {

struct Rates {
  double flops;
  double bytes;
};

// Orders of magnitude, good for comparing plans and not for predicting a machine.
constexpr Rates kHost{1e11, 2e10};
constexpr Rates kAccelerator{1e13, 5e11};
constexpr double kLinkBytesPerSecond = 1.2e10;
constexpr Seconds kLinkLatency = 1e-5;

Seconds step_time(const TaskGraph& graph, const Step& step, const Device& device) {
  if (step.untaken || graph.tasks[step.task].kind != TaskKind::kCompute) {
    return 0;
  }
  Bytes written = 0;
  for (const ValueId value : step.makes) {
    written += graph.values[value].storage;
  }
  Bytes read = 0;
  for (const Use& use : step.uses) {
    read += use.kind == Use::Kind::kRead ? graph.values[use.value].bytes : 0;
  }
  const Rates rates = device.device == "cpu" ? kHost : kAccelerator;
  const Bytes moved = written == 0 ? 0 : written + read;  // A view moves nothing.
  return std::max(step.flops / rates.flops, static_cast<double>(moved) / rates.bytes);
}

}  // namespace

Seconds transfer_time(const TaskGraph& graph, const std::vector<Transfer>& transfers) {
  Seconds total = 0;
  for (const Transfer& transfer : transfers) {
    total += kLinkLatency + static_cast<double>(graph.values[transfer.value].bytes) / kLinkBytesPerSecond;
  }
  return total;
}

Seconds compute_time(const TaskGraph& graph, const Devices& devices, const Labels& labels) {
  Seconds total = 0;
  for (const Step& step : graph.steps) {
    total += step_time(graph, step, devices[labels[step.task]]);
  }
  return total;
}

Seconds least_time(const TaskGraph& graph, const Devices& devices) {
  Seconds total = 0;
  for (const Step& step : graph.steps) {
    Seconds best = step_time(graph, step, devices[graph.tasks[step.task].on_caller ? devices.caller() : DeviceId{}]);
    for (const DeviceId id : devices.offered()) {
      best = std::min(best, step_time(graph, step, devices[id]));
    }
    total += best;
  }
  return total;
}

}  // namespace cleave
