#include "partition/search/labelling.h"

#include <algorithm>
#include <ranges>

#include "cost/evaluate.h"
#include "cost/staging.h"

namespace cleave {
namespace {

Solution stage_for_each_device(const Problem& problem, const NodeLabels& labels) {
  Solution solution;
  for (const DeviceId id : problem.devices.ids()) {
    solution.device.add(id);
  }
  for (const DeviceId label : labels) {
    solution.stage.add(static_cast<StageId>(label));
  }
  return solution;
}

}  // namespace

Labelling::Labelling(const Problem& problem, const Solution& start, const TrueMemory& memory)
    : serial_(without_overlap(problem)),
      memory_(memory),
      order_(run_order(start)),
      position_(order_.size()),
      labels_(start.labels()),
      room_(problem.capacities()),
      evaluator_(serial_, room_, stage_for_each_device(problem, labels_)) {
  for (std::size_t at = 0; at < order_.size(); ++at) {
    position_[order_[at]] = at;
    stages_ += at > 0 && device_at(at) != device_at(at - 1) ? 1 : 0;
  }
  measure();
  keep();
}

Solution Labelling::solution() const {
  return stages_along(order_, labels_);
}

void Labelling::set_label(NodeId node, DeviceId to) {
  for (const std::size_t beside : {position_[node] - 1, position_[node] + 1}) {
    if (beside < order_.size()) {
      stages_ += device_at(beside) == labels_[node] ? 1 : 0;
      stages_ -= device_at(beside) == to ? 1 : 0;
    }
  }
  labels_[node] = to;
}

bool Labelling::move(std::span<const NodeId> nodes, DeviceId to) {
  moving_.clear();
  for (const NodeId& node : nodes) {
    const GroupId group = serial_.nodes[node].group;
    const std::span<const NodeId> together = group == kNone<GroupId> ? std::span(&node, 1) : serial_.groups[group];
    if (labels_[node] != to && std::ranges::all_of(together, [&](NodeId each) { return serial_.allows(each, to); })) {
      for (const NodeId each : together) {
        moved_.emplace_back(each, labels_[each]);
        set_label(each, to);
        moving_.push_back(each);
      }
    }
  }
  steps_ += 2 + nodes.size() + (3 * moving_.size());
  if (moving_.empty()) {
    return false;
  }
  const std::vector<StageId>& stages = evaluator_.order();
  const auto found = std::ranges::find(stages, to, [&](StageId stage) { return evaluator_.solution().device[stage]; });
  evaluator_.move(moving_, found == stages.end() ? evaluator_.open(stages.size(), to) : *found);
  return true;
}

bool Labelling::measure() {
  steps_ += memory_.steps;
  const DeviceBytes memory = memory_.of(solution());
  for (const DeviceId id : room_.ids()) {
    if (const Bytes capacity = serial_.devices[id].capacity; capacity != kUnlimited) {
      room_[id] = evaluator_.memory_on(id) + (capacity - memory[id]);
    }
  }
  return fits(memory, serial_.capacities());
}

void Labelling::keep() {
  evaluator_.keep();
  moved_.clear();
  kept_room_ = room_;
}

void Labelling::undo() {
  evaluator_.undo();
  for (const auto& [node, device] : std::views::reverse(moved_)) {
    set_label(node, device);
  }
  moved_.clear();
  room_ = kept_room_;
}

}  // namespace cleave
