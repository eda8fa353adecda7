#include <algorithm>

#include "cost/evaluate.h"
#include "cost/memory_estimate.h"
#include "partition/fx/fx.h"

namespace cleave {
namespace {

class SizeBasedWalk {
 public:
  /// Devices are opened in the given order. With `stays`, a leftover node prefers the device of the one before it.
  SizeBasedWalk(const FxJob& job, std::vector<DeviceId> unopened, bool stays)
      : job_(job),
        unopened_(std::move(unopened)),
        stays_(stays),
        estimates_(job.room.size(), MemoryEstimate(job.problem)) {}

  std::optional<Solution> run() && {
    DeviceId filling = kNone<DeviceId>;
    bool is_leftover = false;
    for (const NodeId node : job_.problem.nodes.ids()) {
      DeviceId device = group_device(node);
      if (device != kNone<DeviceId>) {
        if (!take(node, device)) {
          return std::nullopt;
        }
      } else if (filling != kNone<DeviceId> && !is_leftover && take(node, filling)) {
        device = filling;
      } else {
        if (!is_leftover) {
          device = open(node);
        }
        if (device != kNone<DeviceId>) {
          // Keep filling the current device if it turned this node down only because it may not run it.
          if (filling == kNone<DeviceId> || job_.problem.allows(node, filling)) {
            filling = device;
          }
          std::erase(unopened_, filling);
        } else {
          is_leftover |= unopened_.empty() && filling != kNone<DeviceId> && job_.problem.allows(node, filling);
          device = pack(node);
        }
      }
      if (device == kNone<DeviceId>) {
        return std::nullopt;
      }
      const bool joins = device == previous_ && (!is_leftover || device == job_.overflow);
      solution_.stage.add(joins ? static_cast<StageId>(solution_.device.size() - 1) : solution_.device.add(device));
      previous_ = device;
    }
    return std::move(solution_);
  }

 private:
  bool take(NodeId node, DeviceId device) { return estimates_[device].try_add(node, device, job_.room[device]); }

  [[nodiscard]] DeviceId group_device(NodeId node) const {
    const GroupId group = job_.problem.nodes[node].group;
    const NodeId first = group == kNone<GroupId> ? node : job_.problem.groups[group].front();
    return first == node ? kNone<DeviceId> : solution_.device_of(first);
  }

  DeviceId open(NodeId node) {
    const auto found = std::ranges::find_if(unopened_, [&](DeviceId device) { return take(node, device); });
    return found == unopened_.end() ? kNone<DeviceId> : *found;
  }

  /// Places a leftover node on the fullest device that takes it. Weightless nodes that follow an overflow stay there.
  DeviceId pack(NodeId node) {
    const bool is_light = job_.problem.nodes[node].least.size == 0;
    if (previous_ != kNone<DeviceId> && (previous_ == job_.overflow ? is_light : stays_) && take(node, previous_)) {
      return previous_;
    }
    std::vector<DeviceId> devices;
    for (const DeviceId id : estimates_.ids()) {
      devices.push_back(id);
    }
    std::ranges::stable_sort(devices, {}, [&](DeviceId id) {
      return std::pair(id == job_.overflow, job_.room[id] - estimates_[id].bytes());
    });
    const auto found = std::ranges::find_if(devices, [&](DeviceId device) { return take(node, device); });
    return found == devices.end() ? kNone<DeviceId> : *found;
  }

  const FxJob& job_;
  std::vector<DeviceId> unopened_;
  bool stays_;
  IdVector<DeviceId, MemoryEstimate> estimates_;
  Solution solution_;
  DeviceId previous_ = kNone<DeviceId>;
};

}  // namespace

std::optional<Solution> partition_by_size(const FxJob& job) {
  std::vector<DeviceId> listed;
  for (const std::vector<DeviceId>& kind : device_kinds(job.problem, job.room)) {
    std::ranges::copy_if(kind, std::back_inserter(listed), [&](DeviceId id) {
      return id != job.overflow && (id != job.problem.caller || job.room[id] != kUnlimited);
    });
  }
  std::ranges::sort(listed);
  std::vector<DeviceId> smallest_first = listed;
  std::ranges::stable_sort(smallest_first, {}, [&](DeviceId id) { return job.problem.devices[id].capacity; });

  // torch.fx opens devices in the listed order, so try that order too, and keep the quickest result.
  std::optional<Solution> best;
  Seconds best_cost = kForever;
  for (const std::vector<DeviceId>* order : {&smallest_first, &listed}) {
    for (const bool stays : {false, true}) {
      std::optional<Solution> found =
          order == &listed && listed == smallest_first ? std::nullopt : SizeBasedWalk(job, *order, stays).run();
      if (const Seconds cost = found ? dataflow_latency(job.problem, *found) : kForever; is_better(cost, best_cost)) {
        best = std::move(found);
        best_cost = cost;
      }
    }
  }
  return best;
}

Placement place_by_size(const Lowering& lowering, const StrategyOptions& /*options*/) {
  return run_fx_strategy(lowering, "size_based", partition_by_size);
}

}  // namespace cleave
